/* Two sources side by side. Whole tensors do not depend on the parallel sizes, so what is left to undo is the
 * padding of vocabularies, the order of fused rows, and, between families, the names. */
#include <inttypes.h>
#include <sys/param.h>

#include "reshard/convert/neutral.h"
#include "reshard/convert/reorder.h"
#include "reshard/report/measure.h"
#include "reshard/report/survey.h"

typedef struct {
    const char *name;
    const Logical *tensor;
    const Param *param; /* NULL for scales and in the neutral form: neither padding nor fused rows */
} Weight;

typedef struct {
    const char *letter;
    Checkpoint *checkpoint;
    VECTOR(const Weight *) weights;
    Map by_name;
} Side;

typedef struct {
    Verifier *verifier;
    const DType *dtype;
    Arena *scratch; /* cleared after each pair of tensors */
    Side sides[2];
} Comparison;

/* ---- Matching names ---- */

static void add_weight(Arena *arena, Side *side, Weight weight)
{
    Weight *kept = arena_copy(arena, &weight, sizeof weight);
    PUSH(arena, side->weights, kept);
    map_set(arena, &side->by_name, kept->name, kept);
}

/* Under quant=int8 the integers are only half of each weight. */
static void add_group_scales(Arena *arena, Side *side, const ShardSet *set)
{
    for (int rank = 0; rank < set->ranks; rank++) {
        const Tensor *scales = object_as_tensor(object_get(set->shards[rank].document.root, "quant_scales"));
        const char *name = arena_printf(arena, "quant_scales of rank %d", rank);
        if (scales)
            add_weight(arena, side, (Weight){name, logical_stored(arena, scales), NULL});
    }
}

static Side own_side(Arena *arena, const char *letter, Checkpoint *checkpoint)
{
    Side side = {.letter = letter, .checkpoint = checkpoint};
    FOR_EACH(param, checkpoint->model.params)
        if ((*param)->whole && (*param)->cut.copies != COPIES_OWN)
            add_weight(arena, &side, (Weight){(*param)->name, (*param)->whole, *param});
    if (checkpoint->sets.count)
        add_group_scales(arena, &side, checkpoint->sets.items[0]);
    return side;
}

/* A second name for a tensor is no tensor that the other side lacks. */
static bool is_lacking(const Weight *weight, const Side *other)
{
    return !map_get(&other->by_name, weight->name) && !(weight->param && weight->param->tied);
}

static size_t count_lacking(const Side *side, const Side *other)
{
    size_t count = 0;
    FOR_EACH(weight, side->weights)
        count += is_lacking(*weight, other);
    return count;
}

/* Changes the sides only if both have a neutral form. */
static void take_neutral_forms(void *argument)
{
    Comparison *comparison = argument;
    Arena *arena = comparison->verifier->arena;
    Side neutral[2];
    for (int i = 0; i < 2; i++) {
        const Side *side = &comparison->sides[i];
        neutral[i] = (Side){.letter = side->letter, .checkpoint = side->checkpoint};
        const char *other = comparison->sides[!i].checkpoint->family->name;
        const Neutral *form = neutral_read(arena, side->checkpoint, other);
        FOR_EACH(part, form->parts)
            add_weight(arena, &neutral[i], (Weight){part->name, part->tensor, NULL});
    }
    memcpy(comparison->sides, neutral, sizeof neutral);
}

static void match_names(Comparison *comparison)
{
    const Side *a = &comparison->sides[0];
    const Side *b = &comparison->sides[1];
    size_t lacking = count_lacking(a, b);
    if (!lacking && !count_lacking(b, a))
        return;
    const char *problem = survey_attempt(comparison->verifier->arena, take_neutral_forms, comparison);
    if (problem && a->checkpoint->family != b->checkpoint->family && 2 * lacking > a->weights.count)
        refuse("A is a %s checkpoint and B a %s one, so they can be compared only by converting them: %s",
               a->checkpoint->family->name, b->checkpoint->family->name, problem);
}

/* ---- Undoing layouts ---- */

static const char *qkv_layout(const Side *side)
{
    const char *layout = object_text(facts_get(&side->checkpoint->facts, "qkv"));
    return layout ? layout : "";
}

/* How the tensor would be cut if its rows were in blocks, which tells whether it is fused, and of what. */
static Cut cut_in_blocks(Arena *arena, const Side *side, const Param *param)
{
    const Checkpoint *checkpoint = side->checkpoint;
    Facts facts = checkpoint_facts(arena, checkpoint, checkpoint->family, &checkpoint->sizes);
    facts_give(&facts, "qkv", object_string(arena, "blocks"));
    return cut_from_rule(param_rule(param, checkpoint->family, &facts), &facts, param->name,
                         &param->whole->shape);
}

/* A fused attention tensor as [head][Q, K, V][element], which is its pieces at one head a rank, in turn. */
static const Logical *by_heads(Arena *arena, const Side *side, const Param *param, int64_t heads)
{
    Cut fused = cut_in_blocks(arena, side, param);
    if (!fused.unit || fused.section_count < 2)
        return param->whole;
    if (!heads || heads > MAX_RANKS || !cut_divides(&fused, &param->whole->shape, (int)heads))
        refuse("A and B lay out %s differently, and it takes the true number of heads to match them; give "
               "heads=",
               param->name);
    if (!strcmp(qkv_layout(side), "elements"))
        return logical_shuffle(arena, param->whole, param->whole->shape.size[0] / heads / fused.section_count,
                               fused.section_count);
    const Logical **pieces = NEW_ARRAY(arena, const Logical *, (size_t)heads);
    for (int head = 0; head < heads; head++)
        pieces[head] = cut_piece(arena, &param->cut, param->whole, head, (int)heads);
    return logical_join(arena, pieces, (size_t)heads, fused.axis);
}

static bool agree_but_on(const Shape *a, Shape b, int64_t axis)
{
    b.size[axis] = a->size[axis];
    return shape_equal(a, &b);
}

/* With the true size unknown, rows that only one side has must be zeros to pass for padding. */
static void remove_padding(Comparison *comparison, const char *name, const Logical *tensors[2], int64_t axis)
{
    Arena *scratch = comparison->scratch;
    int64_t known[2];
    for (int i = 0; i < 2; i++)
        known[i] = facts_count(&comparison->sides[i].checkpoint->facts, "vocab");
    int64_t common = MIN(tensors[0]->shape.size[axis], tensors[1]->shape.size[axis]);
    for (int i = 0; i < 2; i++) {
        int64_t stored = tensors[i]->shape.size[axis];
        int64_t vocab = known[i] ? known[i] : known[!i];
        if (!vocab && stored > common) {
            const Logical *rest = logical_narrow(scratch, tensors[i], axis, common, stored - common);
            const char *label =
                arena_printf(scratch,
                             "%s has %" PRId64 " more rows in %s; if they are padding, give vocab=. "
                             "Against zeros, that part",
                             name, stored - common, comparison->sides[i].letter);
            measure_difference(comparison->verifier, scratch, label, rest,
                               logical_zeros(scratch, rest->dtype, &rest->shape));
        }
        tensors[i] = logical_narrow(scratch, tensors[i], axis, 0, vocab ? MIN(vocab, stored) : common);
    }
}

static const Logical *rounded(Arena *arena, const Logical *tensor, const DType *dtype)
{
    if (!dtype || !dtype_is_computable(tensor->dtype))
        return tensor;
    return logical_flat(arena, recipe_cast(arena, logical_bytes(arena, tensor), tensor->dtype, dtype), dtype,
                        &tensor->shape);
}

/* ---- Comparing ---- */

static void compare_weights(Comparison *comparison, const Weight *a, const Weight *b)
{
    Arena *scratch = comparison->scratch;
    const Side *sides = comparison->sides;
    const Logical *tensors[] = {a->tensor, b->tensor};
    if (a->param && strcmp(qkv_layout(&sides[0]), qkv_layout(&sides[1])) != 0) {
        int64_t heads = MAX(a->param->cut.units, b->param->cut.units);
        tensors[0] = by_heads(scratch, &sides[0], a->param, heads);
        tensors[1] = by_heads(scratch, &sides[1], b->param, heads);
    }
    if (a->param && a->param->cut.is_vocab &&
        agree_but_on(&a->tensor->shape, b->tensor->shape, a->param->cut.axis))
        remove_padding(comparison, a->name, tensors, a->param->cut.axis);

    comparison->verifier->tensors++;
    if (shape_equal(&tensors[0]->shape, &tensors[1]->shape))
        measure_difference(comparison->verifier, scratch, a->name,
                           rounded(scratch, tensors[0], comparison->dtype),
                           rounded(scratch, tensors[1], comparison->dtype));
    else
        verifier_report(comparison->verifier, "%s has shape %s in A but %s in B", a->name,
                        shape_text(scratch, &tensors[0]->shape), shape_text(scratch, &tensors[1]->shape));
    arena_clear(scratch);
}

static void compare_checkpoints(Verifier *verifier, Checkpoint *a, Checkpoint *b, const DType *dtype)
{
    Arena *arena = verifier->arena;
    Comparison comparison = {
        verifier, dtype, arena_child(arena), {own_side(arena, "A", a), own_side(arena, "B", b)}};
    match_names(&comparison);
    const Side *sides = comparison.sides;
    uint64_t bytes = 0;
    for (int i = 0; i < 2; i++) {
        FOR_EACH(weight, sides[i].weights) {
            bytes += (uint64_t)shape_elements(&(*weight)->tensor->shape) * (*weight)->tensor->dtype->size;
            if (is_lacking(*weight, &sides[!i]))
                verifier_report(verifier, "%s is only in %s", (*weight)->name, sides[i].letter);
        }
    }
    verifier->expect(verifier->context, bytes);
    FOR_EACH(weight, sides[0].weights)
        if (map_get(&sides[1].by_name, (*weight)->name))
            compare_weights(&comparison, *weight, map_get(&sides[1].by_name, (*weight)->name));
}

static const Folder *newest_folder(Arena *arena, const Engine *engine)
{
    const Site *site = survey_site(engine);
    const char *newest = survey_newest(arena, site);
    Survey survey = survey_tag(arena, site, newest ? newest : "", false);
    if (survey.problem)
        refuse("%s: %s", site->root, survey.problem);
    return survey.folder;
}

void verify_same(Verifier *verifier, const Engine *a, const Engine *b, const DType *dtype)
{
    const Folder *first = newest_folder(verifier->arena, a);
    const Folder *second = newest_folder(verifier->arena, b);
    if (first->checkpoints.count != second->checkpoints.count)
        refuse("%s holds %zu checkpoints and %s holds %zu; put those to compare in folders of their own",
               first->path, first->checkpoints.count, second->path, second->checkpoints.count);
    for (size_t i = 0; i < first->checkpoints.count; i++)
        compare_checkpoints(verifier, first->checkpoints.items[i], second->checkpoints.items[i], dtype);
}

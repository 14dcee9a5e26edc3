/* Two sources side by side. Whole tensors do not depend on the parallel sizes, so what is left to undo is the
 * padding of vocabularies, the order of fused rows, and, between families, the names. Optimizer state
 * is laid out as its parameter is, so each kind of it is compared as a model of its own. */
#include <inttypes.h>
#include <sys/param.h>

#include "reshard/base/pattern.h"
#include "reshard/model/description.h"
#include "reshard/model/wrappers.h"
#include "reshard/pass/pass.h"
#include "reshard/report/files.h"
#include "reshard/report/measure.h"
#include "reshard/report/saves.h"
#include "reshard/report/survey.h"
#include "reshard/tensor/reorder.h"
#include "reshard/tree/newest/steps.h"

typedef struct {
    const char *name;
    const Logical *tensor;
    const Param *param; /* NULL for scales and for canonical tensors: neither padding nor fused rows */
} Weight;

typedef struct {
    const char *letter;
    Checkpoint *checkpoint;
    const char *key; /* of the optimizer state that is compared; NULL for the weights */
    VECTOR(const Weight *) weights;
    Map by_name;
} Side;

typedef struct {
    Verifier *verifier;
    const DType *dtype;
    const char *prefix; /* of names in findings, as "exp_avg of " */
    Arena *scratch;     /* cleared after each pair of tensors */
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
        const Tensor *scales = object_as_tensor(object_get(set->shards[rank].graph.root, "quant_scales"));
        const char *name = arena_printf(arena, "quant_scales of rank %d", rank);
        if (scales)
            add_weight(arena, side, (Weight){name, logical_stored(arena, scales), NULL});
    }
}

static const char MASTER[] = "the master copy";

static const char *key_of(const State *state)
{
    return object_text(state->key) ? object_text(state->key) : MASTER;
}

/* NULL if the param has none. An optimizer keeps no master copy of a float32 weight: it updates the weight
 * itself. */
static const Logical *compared_tensor(const Side *side, const Param *param)
{
    if (!side->key)
        return param->value.whole;
    const Param *owner = param_owner(param);
    FOR_EACH(state, owner->state)
        if (!strcmp(key_of(state), side->key))
            return state->value.whole;
    bool is_own_master =
        owner->state.count && !strcmp(side->key, MASTER) && owner->value.whole->dtype == FLOAT32;
    return is_own_master ? owner->value.whole : NULL;
}

static void add_own_weights(Arena *arena, Side *side)
{
    const Checkpoint *checkpoint = side->checkpoint;
    if (checkpoint->model.sizes.mp > 1)
        model_require_cuts(arena, &checkpoint->model);
    const char **names = model_bare_names(arena, &checkpoint->model);
    FOR_EACH(param, checkpoint->model.params) {
        const Logical *tensor = compared_tensor(side, *param);
        const char *name = names[(*param)->index];
        if (tensor && (*param)->cut->copies != COPIES_OWN)
            add_weight(arena, side, (Weight){name ? name : (*param)->name, tensor, *param});
    }
    if (checkpoint->model.templates.sets.count && !side->key)
        add_group_scales(arena, side, checkpoint->model.templates.sets.items[0]);
}

/* A second name for a tensor is no tensor that the other side lacks. */
static bool is_lacking(const Weight *weight, const Side *other)
{
    if (map_get(&other->by_name, weight->name))
        return false;
    if (!weight->param)
        return true;
    FOR_EACH(alias, weight->param->aliases)
        if (map_get(&other->by_name, (*alias)->name))
            return false;
    return !weight->param->tied;
}

static size_t count_lacking(const Side *side, const Side *other)
{
    size_t count = 0;
    FOR_EACH(weight, side->weights)
        count += is_lacking(*weight, other);
    return count;
}

/* Changes the sides only if both can be converted. */
static void take_canonical_tensors(void *argument)
{
    Comparison *comparison = argument;
    Arena *arena = comparison->verifier->arena;
    Side canonical[2];
    for (int i = 0; i < 2; i++) {
        const Side *side = &comparison->sides[i];
        canonical[i] = (Side){.letter = side->letter, .checkpoint = side->checkpoint, .key = side->key};
        const char *other = comparison->sides[!i].checkpoint->model.family->name;
        const Model *model = pass_canonical_tensors(arena, &side->checkpoint->model, other);
        FOR_EACH(param, model->params)
            if (compared_tensor(side, *param))
                add_weight(arena, &canonical[i],
                           (Weight){(*param)->name, compared_tensor(side, *param), NULL});
    }
    memcpy(comparison->sides, canonical, sizeof canonical);
}

static void match_names(Comparison *comparison)
{
    const Side *a = &comparison->sides[0];
    const Side *b = &comparison->sides[1];
    size_t lacking = count_lacking(a, b);
    if (!lacking && !count_lacking(b, a))
        return;
    const char *problem = refusal_of(comparison->verifier->arena, take_canonical_tensors, comparison);
    if (problem && strcmp(a->checkpoint->model.family->name, b->checkpoint->model.family->name) != 0 &&
        2 * lacking > a->weights.count)
        refuse("A is a %s checkpoint and B a %s one, so they can be compared only by converting them: %s",
               a->checkpoint->model.family->name, b->checkpoint->model.family->name, problem);
}

/* ---- Undoing layouts ---- */

static const char *qkv_order(const Side *side)
{
    const char *layout = object_text(facts_get(&side->checkpoint->facts, "qkv"));
    return layout ? layout : "";
}

/* How the tensor would be cut if its rows were in blocks, which shows whether it is fused, and of what. */
static Cut cut_in_blocks(Arena *arena, const Side *side, const Param *param)
{
    const Checkpoint *checkpoint = side->checkpoint;
    Facts facts = model_facts(arena, &checkpoint->model);
    facts_give(&facts, "qkv", object_string(arena, "blocks"));
    const Rule *rule = param_rule(param, checkpoint->model.family, &facts);
    return rule ? *rule_cut(rule, &facts, param->name, &param->value.whole->shape) : cut_replicated;
}

/* A fused attention tensor as [head][Q, K, V][element], which is its pieces at one head a rank, in turn. */
static const Logical *by_heads(Arena *arena, const Side *side, const Weight *weight, int64_t heads)
{
    const Param *param = weight->param;
    Cut fused = cut_in_blocks(arena, side, param);
    if (!fused.unit || fused.section_count < 2)
        return weight->tensor;
    if (!heads || heads > MAX_RANKS || !cut_divides(&fused, &weight->tensor->shape, (int)heads))
        refuse(
            "A and B have different QKV orders in %s, and matching them needs the true number of heads; give "
            "heads=",
            param->name);
    if (!strcmp(qkv_order(side), "elements"))
        return logical_shuffle(arena, weight->tensor,
                               weight->tensor->shape.size[0] / heads / fused.section_count,
                               fused.section_count);
    const Logical **pieces = NEW_ARRAY(arena, const Logical *, (size_t)heads);
    for (int head = 0; head < heads; head++)
        pieces[head] = cut_piece(arena, param->cut, weight->tensor, head, (int)heads);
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
                             "Compared with zeros, that range of rows",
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
    const char *name = arena_printf(scratch, "%s%s", comparison->prefix, a->name);
    if (a->param && strcmp(qkv_order(&sides[0]), qkv_order(&sides[1])) != 0) {
        int64_t heads = MAX(a->param->cut->units, b->param->cut->units);
        tensors[0] = by_heads(scratch, &sides[0], a, heads);
        tensors[1] = by_heads(scratch, &sides[1], b, heads);
    }
    if (a->param && a->param->cut->is_vocab &&
        agree_but_on(&a->tensor->shape, b->tensor->shape, a->param->cut->vocab_axis))
        remove_padding(comparison, name, tensors, a->param->cut->vocab_axis);

    comparison->verifier->tensors++;
    if (shape_equal(&tensors[0]->shape, &tensors[1]->shape))
        measure_difference(comparison->verifier, scratch, name,
                           rounded(scratch, tensors[0], comparison->dtype),
                           rounded(scratch, tensors[1], comparison->dtype));
    else
        verifier_report(comparison->verifier, "%s has shape %s in A but %s in B", name,
                        shape_text(scratch, &tensors[0]->shape), shape_text(scratch, &tensors[1]->shape));
    arena_clear(scratch);
}

/* FSDP saves a tied matrix under each of its names, and save_pretrained() under one. */
static bool is_omitted_alias(const Comparison *comparison, const Weight *weight, const Side *side,
                             const Side *other)
{
    const Logical *tensor = weight->tensor;
    const Description *description = other->checkpoint->model.description;
    if (tensor->shape.axes < 2 || !description || !other->checkpoint->reader->omits_tied)
        return false;
    const char *embeddings = object_text(facts_get(&other->checkpoint->facts, "$embedding_names"));
    const Object *ties = object_get(description->config->content, "tie_word_embeddings");
    FOR_EACH(entry, side->weights) {
        const Logical *owner = (*entry)->tensor;
        bool may_be_tied = embeddings && (!ties || value_is_true(ties)) &&
                           (pattern_match(embeddings, (*entry)->name, NULL) ||
                            pattern_match(embeddings, weight->name, NULL));
        if (may_be_tied && logical_alike(owner, tensor) && map_get(&other->by_name, (*entry)->name) &&
            measure_equal(comparison->verifier, comparison->scratch, tensor, owner))
            return true;
    }
    return false;
}

static void compare_sides(Comparison *comparison)
{
    Verifier *verifier = comparison->verifier;
    Side *sides = comparison->sides;
    comparison->scratch = arena_child(verifier->arena);
    for (int i = 0; i < 2; i++)
        add_own_weights(verifier->arena, &sides[i]);
    match_names(comparison);
    uint64_t bytes = 0;
    for (int i = 0; i < 2; i++) {
        FOR_EACH(weight, sides[i].weights) {
            bytes += (uint64_t)shape_elements(&(*weight)->tensor->shape) * (*weight)->tensor->dtype->size;
            if (is_lacking(*weight, &sides[!i]) &&
                !is_omitted_alias(comparison, *weight, &sides[i], &sides[!i]))
                verifier_report(verifier, "%s%s is only in %s", comparison->prefix, (*weight)->name,
                                sides[i].letter);
        }
    }
    verifier->expect(verifier->context, bytes);
    FOR_EACH(weight, sides[0].weights)
        if (map_get(&sides[1].by_name, (*weight)->name))
            compare_weights(comparison, *weight, map_get(&sides[1].by_name, (*weight)->name));
}

/* ---- Optimizer state ---- */

/* Makes the side compare one kind of state. Returns whether it has any. */
static bool take_state(Side *side, const char *key)
{
    side->key = key;
    FOR_EACH(param, side->checkpoint->model.params)
        if (compared_tensor(side, *param))
            return true;
    return false;
}

static void compare_state(Verifier *verifier, const Side *sides, const char *key)
{
    Comparison comparison = {verifier, .prefix = arena_printf(verifier->arena, "%s of ", key),
                             .sides = {sides[0], sides[1]}};
    bool in_a = take_state(&comparison.sides[0], key);
    bool in_b = take_state(&comparison.sides[1], key);
    if (in_a && in_b)
        compare_sides(&comparison);
    else
        verifier_report(verifier, "%s of the optimizer is only in %s", key, sides[in_b].letter);
}

static Strings keys_of(Arena *arena, const Side *sides)
{
    Strings keys = {0};
    for (int i = 0; i < 2; i++)
        FOR_EACH(param, sides[i].checkpoint->model.params)
            FOR_EACH(state, (*param)->state)
                if (!strings_contain(&keys, key_of(state)))
                    PUSH(arena, keys, key_of(state));
    return keys;
}

static void compare_optimizers(Verifier *verifier, const Side *sides)
{
    Arena *arena = verifier->arena;
    const Checkpoint *a = sides[0].checkpoint;
    const Checkpoint *b = sides[1].checkpoint;
    if (!a->optimizer && !b->optimizer) {
        Doubts doubts = {0};
        doubts_add(arena, &doubts,
                   "neither A nor B has optimizer state that ckptfs can read, so optimizer=keep compares "
                   "none; leave that option out");
        verifier_raise(verifier, &doubts, a->folder->site->options->source.strict);
        return;
    }
    if (!a->optimizer || !b->optimizer) {
        verifier_report(verifier, "optimizer state is only in %s", sides[!a->optimizer].letter);
        return;
    }
    int64_t steps[] = {saves_step(arena, a), saves_step(arena, b)};
    if (steps[0] != steps[1] && MIN(steps[0], steps[1]) >= 0)
        verifier_report(verifier, "the optimizer is at step %" PRId64 " in A but at step %" PRId64 " in B",
                        steps[0], steps[1]);
    Strings keys = keys_of(arena, sides);
    FOR_EACH(key, keys)
        compare_state(verifier, sides, *key);
}

/* ---- Sources ---- */

static const Folder *newest_folder(Arena *arena, const Engine *engine, bool with_optimizer)
{
    const Site *site = survey_site(engine);
    const char *newest = survey_newest(arena, site);
    if (survey_is_inner_model(arena, site, newest))
        refuse("%s holds a model that ckptfs does not know, and %s/ is another one inside it; describe the "
               "outer model with family= or rules=FILE, or give the inner one's folder",
               site->root, newest);
    if (newest)
        step_require_one_model(arena, survey_list(arena, site, ""), newest);
    Survey survey = survey_tag(arena, site, newest ? newest : "", with_optimizer);
    if (survey.problem)
        refuse("%s: %s", site->root, survey.problem);
    FOR_EACH(checkpoint, survey.folder->checkpoints)
        if ((*checkpoint)->model.optimizer_problem)
            refuse("%s: %s; or compare the weights alone, without optimizer=keep", site->root,
                   (*checkpoint)->model.optimizer_problem);
    return survey.folder;
}

/* After the comparison, which has summed most records on its way. */
static void check_side(Verifier *verifier, const char *letter, const Folder *folder)
{
    verifier->side = letter;
    verifier_raise(verifier, &folder->doubts, folder->site->options->source.strict);
    files_check_opened(&(FileCheck){verifier, verifier->arena, .crcs_only = true}, folder, NULL);
    FOR_EACH(checkpoint, folder->checkpoints)
        if (folder->with_optimizer)
            saves_check(verifier, verifier->arena, *checkpoint);
    verifier->side = NULL;
}

void verify_same(Verifier *verifier, const Engine *a, const Engine *b, Likeness likeness)
{
    const Folder *first = newest_folder(verifier->arena, a, likeness.with_optimizer);
    const Folder *second = newest_folder(verifier->arena, b, likeness.with_optimizer);
    if (first->checkpoints.count != second->checkpoints.count)
        refuse("%s holds %zu checkpoints and %s holds %zu; put those to compare in folders of their own",
               first->path, first->checkpoints.count, second->path, second->checkpoints.count);
    for (size_t i = 0; i < first->checkpoints.count; i++) {
        Side sides[] = {{"A", .checkpoint = first->checkpoints.items[i]},
                        {"B", .checkpoint = second->checkpoints.items[i]}};
        compare_sides(&(Comparison){verifier, likeness.dtype, "", .sides = {sides[0], sides[1]}});
        if (likeness.with_optimizer)
            compare_optimizers(verifier, sides);
    }
    check_side(verifier, "A", first);
    check_side(verifier, "B", second);
}

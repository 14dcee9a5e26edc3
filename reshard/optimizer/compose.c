/* One rank's optimizer state in a view, cut from the whole tensors and packed as the source's was. */
#include "reshard/optimizer/flat.h"
#include "reshard/optimizer/state.h"
#include "reshard/optimizer/zero.h"

typedef struct {
    Arena *arena;
    const StagePlan *stage;
    const Saved *like;
    Grid place;
} Composer;

Shape piece_shape(const Plan *plan, const Param *param, int rank)
{
    const Cut *cut = &plan->cuts[param->index];
    if (cut->copies == COPIES_OWN)
        return param->pieces[source_rank(rank, plan->sizes.mp, param->ranks)]->shape;
    Shape shape = param->whole->shape;
    if (cut->axis != NOT_CUT)
        shape.size[cut->axis] = (cut->resize ? cut->resize : shape.size[cut->axis]) / plan->sizes.mp;
    return shape;
}

static const Logical *slot_piece(const Composer *composer, const Trained *trained, const Object *key)
{
    const Plan *plan = composer->stage->plan;
    const Param *param = trained->param;
    const Slot *slot = trained_slot(trained, key);
    Cut cut = slot_cut(slot, &plan->cuts[param->index]);
    int mp = plan->sizes.mp;
    bool keeps_its_term = cut.copies == COPIES_SUM && param->cut.copies == COPIES_SUM && mp == param->ranks;
    if (cut.copies == COPIES_OWN || keeps_its_term)
        return slot->pieces[source_rank(composer->place.mp, mp, param->ranks)];
    return cut_piece(composer->arena, &cut, slot->whole, composer->place.mp, mp);
}

/* ---- What each index stands for ---- */

Bundles stage_bundles(Arena *arena, const StagePlan *stage, int rank)
{
    const ZeroFormat *format = &stage->like->format;
    Packing packing = packing_of(stage->like);
    int dp = stage->plan->sizes.dp;
    Bundles bundles = {0};
    for (size_t i = 0; i < stage->groups.count; i++) {
        const Group *group = &stage->groups.items[i];
        const size_t *order = round_robin_order(arena, group->members.count, format->round_robin ? dp : 1);
        Bundle bundle = {.group = i};
        int64_t shares = 0;
        for (size_t place = 0; place < group->members.count; place++) {
            const Trained *member = &group->members.items[order[place]];
            Shape shape = piece_shape(stage->plan, member->param, rank);
            PUSH(arena, bundle.members, member);
            bundle.elements += shape_elements(&shape);
            shares += flat_share(shape_elements(&shape), dp, 1);
            if (packing == PACK_NONE || place + 1 == group->members.count ||
                (packing == PACK_PIECES && shares >= format->sub_group_size)) {
                PUSH(arena, bundles, bundle);
                bundle = (Bundle){.group = i};
                shares = 0;
            }
        }
    }
    return bundles;
}

/* ---- One tensor of one index ---- */

typedef VECTOR(const Recipe *) Recipes;

/* Selects only from the parameters that the range touches. */
static Recipes joined_range(const Composer *composer, const Bundle *bundle, const Object *key, int64_t start,
                            int64_t size)
{
    Recipes parts = {0};
    FOR_EACH(member, bundle->members) {
        Shape shape = piece_shape(composer->stage->plan, (*member)->param, composer->place.mp);
        int64_t elements = shape_elements(&shape);
        int64_t taken = flat_overlap(elements, start, size);
        if (taken)
            PUSH(composer->arena, parts,
                 flat_range(composer->arena, slot_piece(composer, *member, key), start, taken));
        start = start > elements ? start - elements : 0;
        size -= taken;
    }
    uint64_t item = trained_slot(bundle->members.items[0], key)->whole->dtype->size;
    PUSH(composer->arena, parts, recipe_zeros(composer->arena, (uint64_t)size * item));
    return parts;
}

/* Moments keep their padding but in elastic files; master weights only under the bf16 optimizer. */
static bool keeps_padding(const Saved *like, const Object *key)
{
    if (key)
        return !object_is_sequence(like->inner);
    return !object_get(like->object, "zero_stage") && !object_get(like->object, "loss_scaler");
}

static Recipes packed_parts(const Composer *composer, const Bundle *bundle, const Object *key)
{
    Arena *arena = composer->arena;
    int dp = composer->stage->plan->sizes.dp;
    Packing packing = composer->like->wrapper->packing;
    if (packing == PACK_GROUP)
        return joined_range(composer, bundle, key, 0, bundle->elements);
    if (packing == PACK_PARTITION) {
        int64_t share = flat_share(bundle->elements, dp, composer->stage->like->format.alignment);
        int64_t start = composer->place.dp * share;
        return joined_range(
            composer, bundle, key, start,
            keeps_padding(composer->like, key) ? share : flat_overlap(bundle->elements, start, share));
    }
    Recipes parts = {0};
    FOR_EACH(member, bundle->members)
        PUSH(arena, parts, flat_piece(arena, slot_piece(composer, *member, key), composer->place.dp, dp));
    return parts;
}

static Object *compose_slot(const Composer *composer, const Bundle *bundle, const Slot *slot)
{
    Arena *arena = composer->arena;
    if (composer->like->wrapper->packing != PACK_NONE) {
        Recipes parts = packed_parts(composer, bundle, slot->key);
        return flat_object(arena, recipe_concat(arena, parts.items, parts.count), slot->whole->dtype);
    }
    const Tensor *piece =
        logical_object(arena, slot_piece(composer, bundle->members.items[0], slot->key))->tensor;
    Object *object = object_clone(arena, slot->stored, NULL);
    object_refill(object, piece->storage, &piece->shape);
    return object;
}

/* ---- The whole optimizer ---- */

/* Steps are counted in place, so indices that are made from one must not share the count's storage. */
static Object *copy_scalars(Arena *arena, const Trained *trained)
{
    Object *entry = object_clone(arena, trained->entry, NULL);
    FOR_EACH(member, entry->members) {
        const Tensor *tensor = object_as_tensor(member->value);
        if (tensor && !trained_slot(trained, member->key))
            member->value = logical_object(arena, logical_stored(arena, tensor));
    }
    return entry;
}

static Unit compose_unit(const Composer *composer, const Bundle *bundle)
{
    Arena *arena = composer->arena;
    const Trained *first = bundle->members.items[0];
    Unit unit = {.group = bundle->group};
    if (first->entry)
        unit.entry = copy_scalars(arena, first);
    FOR_EACH(slot, first->slots) {
        Object *tensor = compose_slot(composer, bundle, slot);
        if (slot->key)
            object_put(arena, unit.entry, slot->key, tensor);
        else
            unit.master = tensor;
    }
    return unit;
}

static Object *compose_options(Arena *arena, const Group *group, Packing packing)
{
    Object *options = object_clone(arena, group->options, NULL);
    if (packing != PACK_NONE || !object_get(options, "param_names"))
        return options;
    Object *labels = object_container(arena, OBJECT_LIST);
    FOR_EACH(member, group->members)
        object_append(arena, labels, object_string(arena, member->label ? member->label : member->name));
    object_set(arena, options, "param_names", labels);
    return options;
}

void stage_compose(Arena *arena, const StagePlan *stage, const Bundles *bundles, Grid place,
                   const Saved *like, Map *copies)
{
    Composer composer = {arena, stage, like, place};
    Objects groups = {0};
    Units units = {0};
    FOR_EACH(group, stage->groups)
        PUSH(arena, groups, compose_options(arena, group, like->wrapper->packing));
    FOR_EACH(bundle, *bundles)
        PUSH(arena, units, compose_unit(&composer, bundle));
    saved_substitute(arena, like, &groups, &units, copies);
}

Object *optimizer_object(Arena *arena, const StagePlan *stage, int rank)
{
    if (!stage || stage->like->zero)
        return object_none(arena);
    const StageState *like = stage->like;
    int from = source_rank(rank, stage->plan->sizes.mp, like->mp);
    Map copies = {0};
    if (!stage->is_unchanged) {
        Bundles bundles = stage_bundles(arena, stage, rank);
        stage_compose(arena, stage, &bundles, (Grid){.mp = rank}, saved_at(like, 0, from), &copies);
    }
    const Object *object = object_path(like->source.set->shards[from].document.root, like->source.path);
    return object ? object_clone(arena, object, &copies) : object_none(arena);
}

void optimizer_put(Writer *writer, const StagePlan *stage)
{
    Arena *arena = writer->arena;
    Object *root = writer->document.root;
    if (writer->plan->view.dp && object_get(root, "dp_world_size"))
        object_set(arena, root, "dp_world_size", object_int(arena, writer->plan->view.dp));
    if (!stage)
        return;
    schedule_regroup(arena, stage, root);
    if (stage->like->zero) {
        zero_describe(writer, stage, 0);
        return;
    }
    const char *path = stage->like->source.path;
    const char *dot = strrchr(path, '.');
    Object *holder = dot ? object_path(root, arena_copy(arena, path, (size_t)(dot - path))) : root;
    if (!object_is_mapping(holder))
        refuse("%s has no dict to hold %s", stage->like->source.set->names[0], path);
    object_set(arena, holder, dot ? dot + 1 : path, optimizer_object(arena, stage, writer->rank));
}

/* One rank's optimizer state in a view, cut from the whole tensors and packed as the source's was. */
#include "reshard/optimizer/state.h"
#include "reshard/tensor/flat.h"

typedef struct {
    Arena *arena;
    const StagePlan *stage;
    const Saved *origin;
    Grid place; /* its `dp` counts within the team of the index at hand */
} Composer;

static const Logical *state_piece(const Composer *composer, const Trained *trained, const Object *key)
{
    return plan_state_piece(composer->arena, composer->stage->plan, trained->param,
                            param_state(trained->param, key), composer->place.mp);
}

/* ---- What each index stands for ---- */

IndexPlans stage_indices(Arena *arena, const StagePlan *stage, int rank)
{
    const ZeroFormat *format = &stage->origin->format;
    Packing packing = packing_of(stage->origin);
    IndexPlans index_plans = {0};
    for (size_t i = 0; i < stage->groups.count; i++) {
        const Group *group = &stage->groups.items[i];
        Team team = group_team(group->options, stage->experts, stage->plan->sizes.dp);
        const size_t *order =
            round_robin_order(arena, group->members.count, format->round_robin ? team.count : 1);
        IndexPlan index_plan = {.group = i, .team = team};
        int64_t partitions = 0;
        for (size_t place = 0; place < group->members.count; place++) {
            const Trained *member = &group->members.items[order[place]];
            Shape shape = plan_piece_shape(stage->plan, member->param, rank);
            PUSH(arena, index_plan.members, member);
            index_plan.elements += shape_elements(&shape);
            partitions += flat_partition(shape_elements(&shape), team.count, 1);
            if (packing == PACK_NONE || place + 1 == group->members.count ||
                (packing == PACK_PIECES && partitions >= format->sub_group_size)) {
                PUSH(arena, index_plans, index_plan);
                index_plan = (IndexPlan){.group = i, .team = team};
                partitions = 0;
            }
        }
    }
    return index_plans;
}

/* ---- One tensor of one index ---- */

typedef VECTOR(const Recipe *) Recipes;

/* Selects only from the parameters that the range touches. */
static Recipes joined_range(const Composer *composer, const IndexPlan *index_plan, const Object *key,
                            int64_t start, int64_t size)
{
    Recipes parts = {0};
    FOR_EACH(member, index_plan->members) {
        Shape shape = plan_piece_shape(composer->stage->plan, (*member)->param, composer->place.mp);
        int64_t elements = shape_elements(&shape);
        int64_t taken = flat_overlap(elements, start, size);
        if (taken)
            PUSH(composer->arena, parts,
                 flat_range(composer->arena, state_piece(composer, *member, key), start, taken));
        start = start > elements ? start - elements : 0;
        size -= taken;
    }
    uint64_t item = param_state(index_plan->members.items[0]->param, key)->value.whole->dtype->size;
    PUSH(composer->arena, parts, recipe_zeros(composer->arena, (uint64_t)size * item));
    return parts;
}

static Recipes touched_wholes(const Composer *composer, const IndexPlan *index_plan, const Object *key,
                              int64_t partition)
{
    Recipes parts = {0};
    int64_t start = 0;
    FOR_EACH(member, index_plan->members) {
        Shape shape = plan_piece_shape(composer->stage->plan, (*member)->param, composer->place.mp);
        if (flat_touches(partition, composer->place.dp, start, shape_elements(&shape)))
            PUSH(composer->arena, parts, logical_bytes(composer->arena, state_piece(composer, *member, key)));
        start += shape_elements(&shape);
    }
    return parts;
}

/* Moments keep their padding but in elastic files; master weights only under the bf16 optimizer. */
static bool keeps_padding(const Saved *origin, const Object *key)
{
    if (key)
        return !object_is_sequence(origin->inner);
    return !object_get(origin->object, "zero_stage") && !object_get(origin->object, "loss_scaler");
}

static Recipes packed_parts(const Composer *composer, const IndexPlan *index_plan, const Object *key)
{
    Arena *arena = composer->arena;
    int dp = index_plan->team.count;
    Packing packing = composer->origin->wrapper->packing;
    if (packing == PACK_GROUP)
        return joined_range(composer, index_plan, key, 0, index_plan->elements);
    if (packing == PACK_PARTITION) {
        int64_t partition =
            flat_partition(index_plan->elements, dp, composer->stage->origin->format.alignment);
        if (param_state(index_plan->members.items[0]->param, key)->is_unsplit)
            return touched_wholes(composer, index_plan, key, partition);
        int64_t start = composer->place.dp * partition;
        return joined_range(composer, index_plan, key, start,
                            keeps_padding(composer->origin, key)
                                ? partition
                                : flat_overlap(index_plan->elements, start, partition));
    }
    Recipes parts = {0};
    FOR_EACH(member, index_plan->members)
        PUSH(arena, parts, flat_piece(arena, state_piece(composer, *member, key), composer->place.dp, dp));
    return parts;
}

static Object *compose_state(const Composer *composer, const IndexPlan *index_plan, const State *state)
{
    Arena *arena = composer->arena;
    if (composer->origin->wrapper->packing != PACK_NONE) {
        Recipes parts = packed_parts(composer, index_plan, state->key);
        return flat_object(arena, recipe_concat(arena, parts.items, parts.count), state->value.whole->dtype);
    }
    const Tensor *piece =
        logical_object(arena, state_piece(composer, index_plan->members.items[0], state->key))->tensor;
    Object *object = object_clone(arena, state->stored, NULL);
    object_refill(arena, object, piece->storage, piece->shape);
    return object;
}

/* ---- The whole optimizer ---- */

/* Steps are counted in place, so indices that are made from one must not share the count's storage. */
static Object *copy_scalars(Arena *arena, const Trained *trained)
{
    Object *entry = object_clone(arena, trained->entry, NULL);
    FOR_EACH(member, entry->members) {
        const Tensor *tensor = object_as_tensor(member->value);
        if (tensor && !param_state(trained->param, member->key))
            member->value = logical_object(arena, logical_stored(arena, tensor));
    }
    return entry;
}

static Index compose_index(const Composer *composer, const IndexPlan *index_plan)
{
    Arena *arena = composer->arena;
    const Trained *first = index_plan->members.items[0];
    Index index = {.group = index_plan->group};
    if (first->entry)
        index.entry = copy_scalars(arena, first);
    FOR_EACH(state, param_owner(first->param)->state) {
        Object *tensor = compose_state(composer, index_plan, state);
        if (state->key)
            object_put(arena, index.entry, state->key, tensor);
        else
            index.master = tensor;
    }
    return index;
}

static Object *compose_options(Arena *arena, const Group *group, Packing packing)
{
    Object *options = object_clone(arena, group->options, NULL);
    if (packing != PACK_NONE || !object_get(options, "param_names"))
        return options;
    Object *labels = object_add(arena, options, "param_names", OBJECT_LIST);
    FOR_EACH(member, group->members)
        object_append(arena, labels, object_string(arena, member->label ? member->label : member->name));
    return options;
}

void stage_compose(Arena *arena, const StagePlan *stage, const IndexPlans *index_plans, Grid place,
                   const Saved *origin, Map *copies)
{
    Composer composer = {arena, stage, origin, place};
    Objects groups = {0};
    Indices indices = {0};
    FOR_EACH(group, stage->groups)
        PUSH(arena, groups, compose_options(arena, group, origin->wrapper->packing));
    FOR_EACH(index_plan, *index_plans) {
        composer.place.dp = team_place(index_plan->team, place.dp);
        PUSH(arena, indices, compose_index(&composer, index_plan));
    }
    saved_substitute(arena, origin, &groups, &indices, copies);
}

Object *optimizer_object(Arena *arena, const StagePlan *stage, int rank)
{
    if (!stage || stage->origin->source.partitions)
        return object_none(arena);
    const StageState *origin = stage->origin;
    int from = source_rank(rank, stage->plan->sizes.mp, origin->mp);
    Map copies = {0};
    if (!stage->is_unchanged) {
        IndexPlans index_plans = stage_indices(arena, stage, rank);
        stage_compose(arena, stage, &index_plans, (Grid){.mp = rank}, saved_at(origin, 0, from), &copies);
    }
    const Object *object = optimizer_in(origin->source.set, from);
    return object ? object_clone(arena, object, &copies) : object_none(arena);
}

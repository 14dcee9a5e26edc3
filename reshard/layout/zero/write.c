/* A view's ZeRO files, and the keys of its model files that describe them. */
#include "reshard/layout/zero/zero.h"
#include "reshard/optimizer/state.h"
#include "reshard/plan/taken.h"
#include "reshard/tensor/flat.h"

static Object *list_shapes(Arena *arena, const StagePlan *stage, const IndexPlans *index_plans, int rank,
                           bool as_one)
{
    Object *list = object_container(arena, OBJECT_LIST);
    Object *shapes = object_ordered_dict(arena);
    FOR_EACH(index_plan, *index_plans) {
        shapes = as_one ? shapes : object_ordered_dict(arena);
        FOR_EACH(member, index_plan->members) {
            Shape shape = plan_piece_shape(stage->plan, (*member)->param, rank);
            object_set(arena, shapes, (*member)->name, object_size(arena, &shape));
        }
        object_append(arena, list, shapes);
    }
    return as_one ? shapes : list;
}

/* Sets `param_shapes` if the source's file `original` has it, in the same form: one dict, or a list. */
static void put_shapes(Arena *arena, const StagePlan *stage, int rank, const Object *original, Object *root)
{
    const Object *shapes = object_get(original, "param_shapes");
    if (object_is_none(shapes))
        return;
    if (stage->is_unchanged) {
        object_set(arena, root, "param_shapes", object_clone(arena, shapes, NULL));
        return;
    }
    IndexPlans index_plans = stage_indices(arena, stage, rank);
    object_set(arena, root, "param_shapes",
               list_shapes(arena, stage, &index_plans, rank, object_is_mapping(shapes)));
}

/* ---- Model files ---- */

static void put_world_size(Builder *builder)
{
    int dp = builder->plan->view.dp;
    if (dp)
        object_replace(builder->arena, builder->graph.root, "dp_world_size", object_int(builder->arena, dp));
}

static Object *frozen_fragment(Builder *builder, const StagePlan *stage, const Param *param, int dp)
{
    Arena *arena = builder->arena;
    const Logical *piece = plan_piece(arena, builder->plan, param, builder->rank);
    if (object_path(stage->origin->source.partitions[0]->shards[0].graph.root,
                    "optimizer_state_dict.fp32_flat_groups"))
        return flat_object(arena, flat_piece(arena, piece, dp, builder->plan->sizes.dp), piece->dtype);
    const OwnPiece *weight = map_get_at(&builder->pieces, param);
    return weight ? object_tensor(arena, weight->storage, weight->shape) : logical_object(arena, piece);
}

void zero_describe(Builder *builder, const StagePlan *stage, int dp)
{
    Arena *arena = builder->arena;
    const ShardSet *set = stage->origin->source.set;
    const Object *original =
        set->shards[source_rank(builder->rank, builder->plan->sizes.mp, set->ranks)].graph.root;
    Object *root = builder->graph.root;
    put_world_size(builder);
    put_shapes(arena, stage, builder->rank, original, root);

    Object *shapes = object_ordered_dict(arena);
    Object *fragments = object_ordered_dict(arena);
    FOR_EACH(frozen, stage->frozen) {
        Shape shape = plan_piece_shape(builder->plan, frozen->param, builder->rank);
        object_set(arena, shapes, frozen->name, object_size(arena, &shape));
        object_set(arena, fragments, frozen->name, frozen_fragment(builder, stage, frozen->param, dp));
    }
    if (!object_is_none(object_get(original, "frozen_param_shapes")))
        object_set(arena, root, "frozen_param_shapes", shapes);
    if (!object_is_none(object_get(original, "frozen_param_fragments")))
        object_set(arena, root, "frozen_param_fragments", fragments);
}

void zero_put(Builder *builder, const StagePlan *stage)
{
    Arena *arena = builder->arena;
    Object *root = builder->graph.root;
    put_world_size(builder);
    if (!stage)
        return;
    schedule_regroup(arena, stage, root);
    if (stage->origin->source.partitions)
        zero_describe(builder, stage, 0);
    else if (object_is_mapping(root))
        object_set(arena, root, "optimizer", optimizer_object(arena, stage, builder->rank));
    else
        refuse("%s has no dict to hold its optimizer", stage->origin->source.set->names[0]);
}

/* ---- ZeRO files ---- */

static Object *fragment_address(Arena *arena, int64_t numel, int64_t start)
{
    Object *class = object_global(arena, "deepspeed.utils.tensor_fragment", "fragment_address");
    Object *address = object_call(arena, class, object_container(arena, OBJECT_TUPLE));
    address->is_new = true;
    address->state = object_container(arena, OBJECT_DICT);
    object_set(arena, address->state, "numel", object_int(arena, numel));
    object_set(arena, address->state, "start", object_int(arena, start));
    return address;
}

/* The slice that each parameter takes of the rank's partition, which has `partition` elements. */
static Object *map_slices(Arena *arena, const VirtualFile *file, const IndexPlan *index_plan,
                          int64_t partition)
{
    Object *slices = object_ordered_dict(arena);
    int64_t end = -team_place(index_plan->team, file->place.dp) * partition;
    FOR_EACH(member, index_plan->members) {
        Shape shape = plan_piece_shape(file->plan, (*member)->param, file->place.mp);
        int64_t start = end > 0 ? end : 0;
        end += shape_elements(&shape);
        int64_t numel = flat_overlap(end, start, partition - start);
        if (numel > 0)
            object_set(arena, slices, (*member)->name, fragment_address(arena, numel, start));
    }
    return slices;
}

static void describe_partitions(Arena *arena, const VirtualFile *file, const IndexPlans *index_plans,
                                Object *optimizer)
{
    const StagePlan *stage = file->subject;
    int dp = file->plan->sizes.dp;
    Object *counts = object_container(arena, OBJECT_LIST);
    Object *paddings = object_container(arena, OBJECT_LIST);
    Object *slices = object_container(arena, OBJECT_LIST);
    FOR_EACH(index_plan, *index_plans) {
        int64_t partition =
            flat_partition(index_plan->elements, index_plan->team.count, stage->origin->format.alignment);
        int64_t start = team_place(index_plan->team, file->place.dp) * partition;
        object_append(arena, counts, object_int(arena, index_plan->team.count));
        object_append(arena, paddings,
                      object_int(arena, partition - flat_overlap(index_plan->elements, start, partition)));
        if (object_get(optimizer, "param_slice_mappings"))
            object_append(arena, slices, map_slices(arena, file, index_plan, partition));
    }
    object_replace(arena, optimizer, "partition_count",
                   object_is_sequence(object_get(optimizer, "partition_count")) ? counts
                                                                                : object_int(arena, dp));
    object_replace(arena, optimizer, "group_paddings", paddings);
    object_replace(arena, optimizer, "param_slice_mappings", slices);
}

static const Recipe *build_zero_file(Arena *arena, const VirtualFile *file)
{
    const StagePlan *stage = file->subject;
    const StageState *origin = stage->origin;
    const Plan *plan = file->plan;
    int dp = source_rank(file->place.dp, plan->sizes.dp, origin->dp);
    int rank = source_rank(file->place.mp, plan->sizes.mp, origin->mp);
    const Shard *original = &origin->source.partitions[dp]->shards[rank];
    if (stage->is_unchanged)
        return recipe_cached(arena, recipe_source(arena, original->source));

    Map copies = {0};
    IndexPlans index_plans = stage_indices(arena, stage, file->place.mp);
    stage_compose(arena, stage, &index_plans, file->place, saved_at(origin, dp, rank), &copies);
    Graph graph = {object_clone(arena, original->graph.root, &copies), original->graph.protocol};
    describe_partitions(arena, file, &index_plans, object_get(graph.root, "optimizer_state_dict"));
    put_shapes(arena, stage, file->place.mp, original->graph.root, graph.root);
    return torch_write(arena, graph, !plan->options->no_crc);
}

const StagePlan *zero_plan(Plan *plan, const OptimizerTarget *target, int index)
{
    const StagePlan *stage = optimizer_plan(plan, target);
    if (!stage || !stage->origin->source.partitions)
        return stage;
    const char *example = stage->origin->source.partitions[0]->shards[0].file;
    const Grid *sizes = &plan->sizes;
    option_take(plan, KEY_DP);
    if ((int64_t)sizes->mp * sizes->pp * sizes->dp > MAX_ZERO_FILES)
        refuse("%s would have more than %d ZeRO files at %s; choose smaller sizes", plan->model->label,
               MAX_ZERO_FILES, grid_text(plan->arena, sizes));
    const char *of_stage = sizes->pp > 1 ? arena_printf(plan->arena, ",pp=%d", index) : "";
    Team team = target->experts.count ? target->experts : (Team){0, 1, sizes->dp};
    for (int place = 0; place < team.count; place++)
        for (int rank = 0, dp = team_rank(team, place); rank < sizes->mp; rank++)
            plan_add(plan,
                     (VirtualFile){.path = zero_file_name(plan->arena, example, dp, index * sizes->mp + rank),
                                   .build = build_zero_file,
                                   .subject = stage,
                                   .place = {.mp = rank, .pp = index, .dp = dp},
                                   .loaded_by = LOADED_BY_PLACE,
                                   .rank = arena_printf(plan->arena, "mp=%d%s,dp=%d", rank, of_stage, dp)});
    return stage;
}

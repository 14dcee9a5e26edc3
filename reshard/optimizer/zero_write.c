/* A view's ZeRO files, and the keys of its model files that describe them. */
#include "reshard/optimizer/flat.h"
#include "reshard/optimizer/state.h"
#include "reshard/optimizer/zero.h"

static Object *list_shapes(Arena *arena, const StagePlan *stage, const Bundles *bundles, int rank,
                           bool as_one)
{
    Object *list = object_container(arena, OBJECT_LIST);
    Object *shapes = object_ordered_dict(arena);
    FOR_EACH(bundle, *bundles) {
        shapes = as_one ? shapes : object_ordered_dict(arena);
        FOR_EACH(member, bundle->members) {
            Shape shape = piece_shape(stage->plan, (*member)->param, rank);
            object_set(arena, shapes, (*member)->name, object_size(arena, &shape));
        }
        object_append(arena, list, shapes);
    }
    return as_one ? shapes : list;
}

/* Spelled as the source's `original`, if that has any. */
static void put_shapes(Arena *arena, const StagePlan *stage, int rank, const Object *original, Object *root)
{
    const Object *shapes = object_get(original, "param_shapes");
    if (object_is_none(shapes))
        return;
    if (stage->is_unchanged) {
        object_set(arena, root, "param_shapes", object_clone(arena, shapes, NULL));
        return;
    }
    Bundles bundles = stage_bundles(arena, stage, rank);
    object_set(arena, root, "param_shapes",
               list_shapes(arena, stage, &bundles, rank, object_is_mapping(shapes)));
}

/* ---- Model files ---- */

static Object *frozen_fragment(Writer *writer, const StagePlan *stage, const Param *param, int dp)
{
    Arena *arena = writer->arena;
    const Logical *piece = plan_piece(arena, writer->plan, param, writer->rank);
    if (object_path(stage->like->zero[0]->shards[0].document.root, "optimizer_state_dict.fp32_flat_groups"))
        return flat_object(arena, flat_piece(arena, piece, dp, writer->plan->sizes.dp), piece->dtype);
    const Tensor *weight = map_get_at(&writer->storages, param);
    return weight ? object_tensor(arena, weight->storage, &weight->shape) : logical_object(arena, piece);
}

void zero_describe(Writer *writer, const StagePlan *stage, int dp)
{
    Arena *arena = writer->arena;
    const ShardSet *set = stage->like->source.set;
    const Object *original =
        set->shards[source_rank(writer->rank, writer->plan->sizes.mp, set->ranks)].document.root;
    Object *root = writer->document.root;
    if (object_get(root, "dp_world_size"))
        object_set(arena, root, "dp_world_size", object_int(arena, writer->plan->sizes.dp));
    put_shapes(arena, stage, writer->rank, original, root);

    Object *shapes = object_ordered_dict(arena);
    Object *fragments = object_ordered_dict(arena);
    FOR_EACH(frozen, stage->frozen) {
        Shape shape = piece_shape(writer->plan, frozen->param, writer->rank);
        object_set(arena, shapes, frozen->name, object_size(arena, &shape));
        object_set(arena, fragments, frozen->name, frozen_fragment(writer, stage, frozen->param, dp));
    }
    if (!object_is_none(object_get(original, "frozen_param_shapes")))
        object_set(arena, root, "frozen_param_shapes", shapes);
    if (!object_is_none(object_get(original, "frozen_param_fragments")))
        object_set(arena, root, "frozen_param_fragments", fragments);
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

/* Where in the rank's partition, of `share` elements, each parameter that reaches into it lies. */
static Object *map_slices(Arena *arena, const VirtualFile *file, const Bundle *bundle, int64_t share)
{
    Object *slices = object_ordered_dict(arena);
    int64_t end = -file->place.dp * share;
    FOR_EACH(member, bundle->members) {
        Shape shape = piece_shape(file->plan, (*member)->param, file->place.mp);
        int64_t start = end > 0 ? end : 0;
        end += shape_elements(&shape);
        int64_t numel = flat_overlap(end, start, share - start);
        if (numel > 0)
            object_set(arena, slices, (*member)->name, fragment_address(arena, numel, start));
    }
    return slices;
}

static void replace(Arena *arena, Object *dict, const char *key, Object *value)
{
    if (object_get(dict, key))
        object_set(arena, dict, key, value);
}

static void describe_partitions(Arena *arena, const VirtualFile *file, const Bundles *bundles,
                                Object *optimizer)
{
    const StagePlan *stage = file->subject;
    int dp = file->plan->sizes.dp;
    Object *counts = object_container(arena, OBJECT_LIST);
    Object *paddings = object_container(arena, OBJECT_LIST);
    Object *slices = object_container(arena, OBJECT_LIST);
    FOR_EACH(bundle, *bundles) {
        int64_t share = flat_share(bundle->elements, dp, stage->like->format.alignment);
        object_append(arena, counts, object_int(arena, dp));
        object_append(
            arena, paddings,
            object_int(arena, share - flat_overlap(bundle->elements, file->place.dp * share, share)));
        if (object_get(optimizer, "param_slice_mappings"))
            object_append(arena, slices, map_slices(arena, file, bundle, share));
    }
    replace(arena, optimizer, "partition_count",
            object_is_sequence(object_get(optimizer, "partition_count")) ? counts : object_int(arena, dp));
    replace(arena, optimizer, "group_paddings", paddings);
    replace(arena, optimizer, "param_slice_mappings", slices);
}

static const Recipe *build_zero_file(Arena *arena, const VirtualFile *file)
{
    const StagePlan *stage = file->subject;
    const StageState *like = stage->like;
    const Plan *plan = file->plan;
    int dp = source_rank(file->place.dp, plan->sizes.dp, like->dp);
    int rank = source_rank(file->place.mp, plan->sizes.mp, like->mp);
    const Shard *original = &like->zero[dp]->shards[rank];
    if (stage->is_unchanged)
        return recipe_cached(arena, recipe_source(arena, original->source));

    Map copies = {0};
    Bundles bundles = stage_bundles(arena, stage, file->place.mp);
    stage_compose(arena, stage, &bundles, file->place, saved_at(like, dp, rank), &copies);
    Document document = {object_clone(arena, original->document.root, &copies), original->document.protocol};
    describe_partitions(arena, file, &bundles, object_get(document.root, "optimizer_state_dict"));
    put_shapes(arena, stage, file->place.mp, original->document.root, document.root);
    return torch_write(arena, document, !plan->checkpoint->folder->site->options->no_crc);
}

void zero_place(Plan *plan, const StagePlan *stage, int index)
{
    const Grid *sizes = &plan->sizes;
    if ((int64_t)sizes->mp * sizes->pp * sizes->dp > MAX_ZERO_FILES)
        refuse("%s would have more than %d ZeRO files at %s; choose smaller sizes",
               plan->checkpoint->folder->label, MAX_ZERO_FILES, grid_text(plan->arena, sizes));
    const char *of_stage = sizes->pp > 1 ? arena_printf(plan->arena, ",pp=%d", index) : "";
    for (int dp = 0; dp < sizes->dp; dp++)
        for (int rank = 0; rank < sizes->mp; rank++)
            plan_add(plan,
                     (VirtualFile){
                         .path = zero_file_name(plan->arena, plan->checkpoint, dp, index * sizes->mp + rank),
                         .build = build_zero_file,
                         .subject = stage,
                         .place = {.mp = rank, .pp = index, .dp = dp},
                         .rank = arena_printf(plan->arena, "mp=%d%s,dp=%d", rank, of_stage, dp)});
}

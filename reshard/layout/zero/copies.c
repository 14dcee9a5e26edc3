/* A ZeRO file that was copied over another rank's has the right shapes and does not name its rank. Only the
 * CRCs of its master weights show it. */
#include "reshard/layout/zero/zero.h"
#include "reshard/optimizer/state.h"

/* Appends the CRCs of the file's master weights. False if those are unknown, or only of zeros (padding). */
static bool fingerprint(Arena *arena, const Object *optimizer, Buffer *print)
{
    const Object *masters = object_get(optimizer, "fp32_flat_groups");
    masters = masters ? masters : object_get(optimizer, "single_partition_of_fp32_groups");
    bool has_values = false;
    for (size_t i = 0; object_is_sequence(masters) && i < masters->items.count; i++) {
        const Tensor *tensor = object_as_tensor(masters->items.items[i]);
        uint32_t crc, of_zeros;
        if (tensor && !shape_elements(tensor->shape))
            continue;
        if (!tensor || !recipe_known_crc(tensor->storage->data, &crc))
            return false;
        const Recipe *zeros = recipe_zeros(arena, recipe_size(tensor->storage->data));
        has_values |= recipe_known_crc(zeros, &of_zeros) && crc != of_zeros;
        int64_t fields[] = {crc, tensor->offset, shape_elements(tensor->shape)};
        buffer_append(arena, print, fields, sizeof fields);
    }
    return has_values;
}

static bool is_cut(const NamedParam *named)
{
    return named && named->param->value.whole && named->param->cut->axis != NOT_CUT;
}

static bool names_a_cut_param(const Object *dicts, const Map *by_name)
{
    for (size_t i = 0; object_is_sequence(dicts) && i < dicts->items.count; i++)
        if (object_is_mapping(dicts->items.items[i]))
            FOR_EACH(member, dicts->items.items[i]->members)
                if (object_text(member->key) && is_cut(map_get(by_name, object_text(member->key))))
                    return true;
    return false;
}

void zero_doubt_copies(Checkpoint *checkpoint, const OptimizerSource *source, int stage)
{
    Folder *folder = checkpoint->folder;
    ShardSet **sets = map_find(&checkpoint->zero_files->stages, &stage, sizeof stage);
    if (!sets)
        return;
    Arena *scratch = arena_child(folder->arena);
    Map by_name = params_by_name(scratch, &source->params);
    bool trains_a_cut_param =
        names_a_cut_param(object_get(source->set->shards[0].graph.root, "param_shapes"), &by_name);
    Map seen = {0};
    int dp = zero_find(checkpoint);
    for (int i = 0; i < dp * source->set->ranks; i++) {
        const ShardSet *set = sets[i / source->set->ranks];
        int rank = i % source->set->ranks;
        const Object *optimizer = object_get(set->shards[rank].graph.root, "optimizer_state_dict");
        Buffer print = {0};
        if (!fingerprint(scratch, optimizer, &print))
            continue;
        /* Tensor-parallel ranks rightly agree on a partition that holds only replicas. */
        bool has_some_of_each = dp == 1 || object_get(optimizer, "fp32_flat_groups");
        if (has_some_of_each ? !trains_a_cut_param
                             : !names_a_cut_param(object_get(optimizer, "param_slice_mappings"), &by_name))
            buffer_printf(scratch, &print, "%d", rank);
        void **first = map_place(scratch, &seen, print.items, print.count);
        if (*first) {
            doubts_add(folder->arena, &folder->doubts,
                       "%s and %s hold the same master weights, as if one was copied over the other; restore "
                       "the right file",
                       (const char *)*first, set->names[rank]);
            break;
        }
        *first = (void *)set->names[rank];
    }
    arena_clear(scratch);
}

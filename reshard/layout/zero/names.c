/* Which parameters ZeRO's flat buffers hold, and in what order. */
#include "reshard/layout/zero/zero.h"
#include "reshard/optimizer/state.h"
#include "reshard/tensor/flat.h"

enum { DEFAULT_SUB_GROUP_SIZE = 1000000000 };

static NamedParams listed_params(Arena *arena, const StageState *stage, const Map *by_name,
                                 const Object *shapes)
{
    const char *file = stage->source.set->names[0];
    NamedParams params = {0};
    FOR_EACH(member, shapes->members) {
        Shape shape;
        const char *name = zero_named_shape(member, file, &shape);
        const NamedParam *named = map_get(by_name, name);
        if (!named || !named->param->value.pieces ||
            !shape_equal(&shape, &named->param->value.pieces[0]->shape))
            refuse("%s: param_shapes lists %s %s, which is not among the weights", file, name,
                   shape_text(arena, &shape));
        PUSH(arena, params, *named);
    }
    return params;
}

static int64_t master_length(const StageState *stage, int place, size_t index)
{
    int dp = team_rank(index_team(stage, index), place);
    return shape_elements(object_as_tensor(saved_at(stage, dp, 0)->indices.items[index].master)->shape);
}

/* Older versions list all groups in one dict, so each buffer takes names until it is full. */
static void fill_buffers(Arena *arena, const StageState *stage, NamedParams all, NamedParams *indices)
{
    int partitions = packing_of(stage) == PACK_PIECES ? stage->dp : 1;
    size_t next = 0;
    for (size_t index = 0; index < stage->saved->indices.count; index++) {
        int64_t room = 0;
        for (int dp = 0; dp < index_team(stage, index).count; dp++)
            room += master_length(stage, dp, index);
        for (; next < all.count; next++) {
            room -=
                partitions *
                flat_partition(shape_elements(&all.items[next].param->value.pieces[0]->shape), partitions, 1);
            if (room < 0)
                break;
            PUSH(arena, indices[index], all.items[next]);
        }
    }
    if (next < all.count)
        refuse("%s has no room for %s, which param_shapes lists", stage->saved->file, all.items[next].name);
}

static NamedParams *read_names(Arena *arena, const StageState *stage, const Object *shapes)
{
    size_t count = stage->saved->indices.count;
    Map by_name = params_by_name(arena, &stage->source.params);
    NamedParams *indices = NEW_ARRAY(arena, NamedParams, count);
    if (shapes->items.count == count)
        for (size_t i = 0; i < count; i++)
            indices[i] = listed_params(arena, stage, &by_name, shapes->items.items[i]);
    else if (shapes->items.count == 1)
        fill_buffers(arena, stage, listed_params(arena, stage, &by_name, shapes->items.items[0]), indices);
    else
        refuse("%s has %zu flat buffers, but param_shapes lists %zu", stage->saved->file, count,
               shapes->items.count);
    return indices;
}

static const Object *zero_setting(Arena *arena, const StageState *stage, const char *key)
{
    const char *path = arena_printf(arena, "ds_config.zero_optimization.%s", key);
    const Object *value = object_path(stage->source.partitions[0]->shards[0].graph.root, path);
    return value ? value : object_path(stage->source.set->shards[0].graph.root, path);
}

/* For files that do not record it: whether the shuffle explains an order that is not the model's. */
static bool looks_shuffled(Arena *arena, const StageState *stage, const NamedParams *indices)
{
    Map by_name = params_by_name(arena, &stage->source.params);
    bool differs = false;
    for (size_t index = 0; index < stage->saved->indices.count; index++) {
        size_t count = indices[index].count;
        const size_t *order = round_robin_order(arena, count, index_team(stage, index).count);
        const NamedParam **plain = NEW_ARRAY(arena, const NamedParam *, count);
        for (size_t place = 0; place < count; place++) {
            plain[order[place]] = map_get(&by_name, indices[index].items[place].name);
            differs |= order[place] != place;
        }
        for (size_t i = 1; i < count; i++)
            if (plain[i] < plain[i - 1])
                return false;
    }
    return differs;
}

/* Older versions did not align; that shows only where a partition came out odd. */
static int find_alignment(const StageState *stage)
{
    for (size_t index = 0; index < stage->saved->indices.count; index++)
        if (index_team(stage, index).count > 1 && master_length(stage, 0, index) % 2 &&
            master_length(stage, 1, index))
            return 1;
    return 2;
}

static ZeroFormat find_format(Arena *arena, const StageState *stage, const NamedParams *indices)
{
    ZeroFormat format = {.alignment = 1};
    if (packing_of(stage) == PACK_PIECES) {
        if (!object_integer(zero_setting(arena, stage, "sub_group_size"), &format.sub_group_size))
            format.sub_group_size = DEFAULT_SUB_GROUP_SIZE;
        return format;
    }
    format.alignment = find_alignment(stage);
    /* The bf16 optimizer, which records no stage, ignores the setting. */
    bool is_asked = value_is_true(zero_setting(arena, stage, "round_robin_gradients")) &&
                    object_get(stage->saved->object, "zero_stage");
    format.round_robin = is_asked || looks_shuffled(arena, stage, indices);
    return format;
}

NamedParams *zero_list_params(Arena *arena, const Model *model, StageState *stage)
{
    const Object *shapes =
        zero_param_shapes(arena, stage->source.set->shards, stage->source.partitions[0]->shards);
    NamedParams *indices = shapes ? read_names(arena, stage, shapes) : match_params(arena, model, stage);
    stage->format = find_format(arena, stage, indices);
    if (!shapes && stage->format.round_robin)
        refuse("%s was saved with round_robin_gradients, but has no param_shapes", stage->saved->file);
    return indices;
}

/* Which parameters ZeRO's flat buffers hold, and in what order. */
#include "reshard/optimizer/flat.h"
#include "reshard/optimizer/state.h"
#include "reshard/optimizer/zero.h"

enum { DEFAULT_SUB_GROUP_SIZE = 1000000000 };

size_t *round_robin_order(Arena *arena, size_t count, int dp)
{
    size_t *order = NEW_ARRAY(arena, size_t, count);
    size_t place = 0;
    for (size_t first = 0; first < (size_t)dp && first < count; first++)
        for (size_t i = first; i < count; i += (size_t)dp)
            order[place++] = i;
    return order;
}

static Holdings named_holdings(Arena *arena, const StageState *stage, const Map *by_name,
                               const Object *shapes)
{
    const char *file = stage->source.set->names[0];
    Holdings holdings = {0};
    FOR_EACH(member, shapes->members) {
        Shape shape;
        const char *name = zero_named_shape(member, file, &shape);
        const Holding *holding = map_get(by_name, name);
        if (!holding || !holding->param->pieces || !shape_equal(&shape, &holding->param->pieces[0]->shape))
            refuse("%s: param_shapes lists %s %s, which is not among the weights", file, name,
                   shape_text(arena, &shape));
        PUSH(arena, holdings, *holding);
    }
    return holdings;
}

static int64_t master_length(const StageState *stage, int dp, size_t unit)
{
    return shape_elements(&object_as_tensor(saved_at(stage, dp, 0)->units.items[unit].master)->shape);
}

/* Older versions list all groups in one dict, so each buffer takes names until it is full. */
static void deal_out(Arena *arena, const StageState *stage, Holdings all, Holdings *units)
{
    int shares = packing_of(stage) == PACK_PIECES ? stage->dp : 1;
    size_t next = 0;
    for (size_t unit = 0; unit < stage->saved->units.count; unit++) {
        int64_t room = 0;
        for (int dp = 0; dp < stage->dp; dp++)
            room += master_length(stage, dp, unit);
        for (; next < all.count; next++) {
            room -= shares * flat_share(shape_elements(&all.items[next].param->pieces[0]->shape), shares, 1);
            if (room < 0)
                break;
            PUSH(arena, units[unit], all.items[next]);
        }
    }
    if (next < all.count)
        refuse("%s has no room for %s, which param_shapes lists", stage->saved->file, all.items[next].name);
}

static Holdings *read_names(Arena *arena, const StageState *stage, const Object *shapes)
{
    size_t count = stage->saved->units.count;
    Map by_name = holdings_by_name(arena, &stage->source.holdings);
    Holdings *units = NEW_ARRAY(arena, Holdings, count);
    if (shapes->items.count == count)
        for (size_t i = 0; i < count; i++)
            units[i] = named_holdings(arena, stage, &by_name, shapes->items.items[i]);
    else if (shapes->items.count == 1)
        deal_out(arena, stage, named_holdings(arena, stage, &by_name, shapes->items.items[0]), units);
    else
        refuse("%s has %zu flat buffers, but param_shapes lists %zu", stage->saved->file, count,
               shapes->items.count);
    return units;
}

static const Object *zero_setting(Arena *arena, const StageState *stage, const char *key)
{
    const char *path = arena_printf(arena, "ds_config.zero_optimization.%s", key);
    const Object *value = object_path(stage->zero[0]->shards[0].document.root, path);
    return value ? value : object_path(stage->source.set->shards[0].document.root, path);
}

/* For files that do not record it: whether the shuffle explains an order that is not the model's. */
static bool looks_shuffled(Arena *arena, const StageState *stage, const Holdings *units)
{
    Map by_name = holdings_by_name(arena, &stage->source.holdings);
    bool differs = false;
    for (size_t unit = 0; unit < stage->saved->units.count; unit++) {
        size_t count = units[unit].count;
        const size_t *order = round_robin_order(arena, count, stage->dp);
        const Holding **plain = NEW_ARRAY(arena, const Holding *, count);
        for (size_t place = 0; place < count; place++) {
            plain[order[place]] = map_get(&by_name, units[unit].items[place].name);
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
    for (size_t unit = 0; stage->dp > 1 && unit < stage->saved->units.count; unit++)
        if (master_length(stage, 0, unit) % 2 && master_length(stage, 1, unit))
            return 1;
    return 2;
}

static ZeroFormat find_format(Arena *arena, const StageState *stage, const Holdings *units)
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
    format.round_robin = is_asked || looks_shuffled(arena, stage, units);
    return format;
}

Holdings *zero_name_units(const Checkpoint *checkpoint, StageState *stage)
{
    Arena *arena = checkpoint->folder->arena;
    const Object *shapes = zero_param_shapes(arena, stage->source.set->shards, stage->zero[0]->shards);
    Holdings *units = shapes ? read_names(arena, stage, shapes) : match_units(checkpoint, stage);
    stage->format = find_format(arena, stage, units);
    if (!shapes && stage->format.round_robin)
        refuse("%s was saved with round_robin_gradients, but has no param_shapes", stage->saved->file);
    return units;
}

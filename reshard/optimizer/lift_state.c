/* From one stage's pickled optimizers to whole tensors, parameter by parameter. */
#include "reshard/optimizer/flat.h"
#include "reshard/optimizer/state.h"

enum { MAX_ENTRY_SIZE = 64 };

typedef struct {
    Arena *arena;
    StageState *stage;
    Replicas replicas;
    size_t unit;
    Trained *members; /* of that unit, in the order they are stored */
    size_t count;
} Lifter;

static const Unit *unit_at(const Lifter *lifter, int dp, int rank)
{
    return &saved_at(lifter->stage, dp, rank)->units.items[lifter->unit];
}

static const char *key_text(Arena *arena, const Object *key)
{
    return key ? value_text(arena, key) : "the master copy";
}

const Slot *trained_slot(const Trained *trained, const Object *key)
{
    FOR_EACH(slot, trained->slots)
        if (slot->key && key ? object_equal(slot->key, key) : slot->key == key)
            return slot;
    return NULL;
}

/* ---- The files ---- */

static bool is_alike(const Saved *a, const Saved *b)
{
    if (!saved_same_form(a, b) || a->groups.count != b->groups.count || a->units.count != b->units.count)
        return false;
    for (size_t i = 0; i < a->units.count; i++) {
        const Unit *one = &a->units.items[i];
        const Unit *other = &b->units.items[i];
        if (one->group != other->group || !one->entry != !other->entry ||
            (one->entry && one->entry->members.count != other->entry->members.count))
            return false;
    }
    return true;
}

static void parse_files(Arena *arena, StageState *stage)
{
    Saved *saved = stage->saved = NEW_ARRAY(arena, Saved, (size_t)stage->dp * (size_t)stage->mp);
    for (int dp = 0; dp < stage->dp; dp++) {
        const ShardSet *set = stage->zero ? stage->zero[dp] : stage->source.set;
        const char *path = stage->zero ? "optimizer_state_dict" : stage->source.path;
        for (int rank = 0; rank < stage->mp; rank++, saved++) {
            *saved = saved_parse(arena, object_path(set->shards[rank].document.root, path), set->names[rank],
                                 stage->zero);
            if (!is_alike(saved, stage->saved))
                refuse("the optimizers of %s and %s are not alike; restore the right file",
                       stage->saved->file, saved->file);
        }
    }
    const char *stray = stray_tensor(arena, stage->saved->object, stage->saved);
    if (stray)
        refuse("%s: nothing tells how to cut the optimizer's tensor %s", stage->saved->file, stray);
}

/* Files of another save have the right shapes, and only this gives them away. */
static void check_steps(const Lifter *lifter)
{
    const StageState *stage = lifter->stage;
    uint32_t crcs[2] = {0};
    const Object *first = object_get(unit_at(lifter, 0, 0)->entry, "step");
    for (int i = 0; first && lifter->replicas == REPLICAS_CHECK && i < stage->dp * stage->mp; i++) {
        const Object *step = object_get(stage->saved[i].units.items[lifter->unit].entry, "step");
        const Tensor *tensor = object_as_tensor(step);
        bool is_known = tensor && recipe_known_crc(tensor->storage->data, &crcs[i > 0]);
        if (!object_equal(first, step) || (i && is_known && crcs[0] && crcs[0] != crcs[1]))
            refuse("%s and %s were saved at different steps; restore the right file", stage->saved->file,
                   stage->saved[i].file);
    }
}

/* ---- One tensor of one unit ---- */

static void take_shaped(const Lifter *lifter, Slot *slot, int rank)
{
    Arena *arena = lifter->arena;
    const Param *param = lifter->members->param;
    const Tensor *tensor = object_as_tensor(unit_value(unit_at(lifter, 0, rank), slot->key));
    if (!tensor || tensor->flags || !tensor->dtype->floating ||
        !shape_equal(&tensor->shape, &param->pieces[rank]->shape))
        refuse(
            "%s: %s of %s is not a floating-point tensor of shape %s; factored and 8-bit state cannot be cut",
            saved_at(lifter->stage, 0, rank)->file, key_text(arena, slot->key), param->name,
            shape_text(arena, &param->pieces[rank]->shape));
    slot->stored = unit_value(unit_at(lifter, 0, 0), slot->key);
    slot->pieces[rank] = logical_stored(arena, tensor);
}

static void take_packed(const Lifter *lifter, Slot *slots, int rank)
{
    Arena *arena = lifter->arena;
    const StageState *stage = lifter->stage;
    Object **parts = NEW_ARRAY(arena, Object *, (size_t)stage->dp);
    const char **files = NEW_ARRAY(arena, const char *, (size_t)stage->dp);
    for (int dp = 0; dp < stage->dp; dp++) {
        parts[dp] = unit_value(unit_at(lifter, dp, rank), slots->key);
        files[dp] = saved_at(stage, dp, rank)->file;
    }
    FlatReader reader = flat_open(arena, packing_of(stage), parts, files, stage->dp);
    for (size_t i = 0; i < lifter->count; i++)
        slots[i].pieces[rank] =
            flat_take(arena, &reader, &lifter->members[i].param->pieces[rank]->shape, reader.dtype);
    flat_close(&reader);
}

static void lift_slot(const Lifter *lifter, Object *key)
{
    Arena *arena = lifter->arena;
    const StageState *stage = lifter->stage;
    Slot *slots = NEW_ARRAY(arena, Slot, lifter->count);
    for (size_t i = 0; i < lifter->count; i++)
        slots[i] = (Slot){.key = key, .pieces = NEW_ARRAY(arena, const Logical *, (size_t)stage->mp)};
    for (int rank = 0; rank < stage->mp; rank++)
        (packing_of(stage) == PACK_NONE ? take_shaped : take_packed)(lifter, slots, rank);

    for (size_t i = 0; i < lifter->count; i++) {
        const Param *param = lifter->members[i].param;
        Cut cut = slot_cut(&slots[i], &param->cut);
        const char *label =
            arena_printf(arena, "%s of %s of %s", key_text(arena, key), param->name, stage->saved->file);
        slots[i].whole = cut_join(arena, &cut, slots[i].pieces, stage->mp, lifter->replicas, label);
        PUSH(arena, lifter->members[i].slots, slots[i]);
    }
}

/* ---- One unit ---- */

/* Whether it is a count or the like, which every rank gets as it is. */
static bool is_scalar(const Lifter *lifter, const Member *member)
{
    const Tensor *tensor = object_as_tensor(member->value);
    if (!tensor)
        return !stray_tensor(lifter->arena, member->value, NULL);
    if (object_text(member->key) && !strcmp(object_text(member->key), "step"))
        return shape_elements(&tensor->shape) == 1;
    if (packing_of(lifter->stage) != PACK_NONE)
        return !tensor->shape.axes;
    return shape_elements(&tensor->shape) == 1 &&
           !shape_equal(&tensor->shape, &lifter->members->param->pieces[0]->shape);
}

static void lift_unit(const Lifter *lifter)
{
    const Unit *unit = unit_at(lifter, 0, 0);
    if (unit->master)
        lift_slot(lifter, NULL);
    if (!unit->entry)
        return;
    if (unit->entry->members.count > MAX_ENTRY_SIZE)
        refuse("%s: the optimizer keeps too many values for one parameter", lifter->stage->saved->file);
    check_steps(lifter);
    FOR_EACH(member, unit->entry->members)
        if (!is_scalar(lifter, member))
            lift_slot(lifter, member->key);
}

/* Where parameters of full precision stand among the others, only the others have master weights. */
static void deal_masters(Saved *saved, const Holdings *units)
{
    for (size_t i = 0, taken = 0; i < saved->units.count; i++) {
        Unit *unit = &saved->units.items[i];
        const Object *masters = saved_groups_masters(saved, unit->group);
        if (masters && units[i].items->param->pieces[0]->dtype != FLOAT32)
            unit->master = object_at(masters, (int64_t)taken++);
        if (i + 1 < saved->units.count && unit[1].group == unit->group)
            continue;
        if (masters && taken != masters->items.count)
            refuse("%s: group %zu has %zu master weights for %zu parameters in half precision", saved->file,
                   unit->group, masters->items.count, taken);
        taken = 0;
    }
}

static Trained *begin_members(Arena *arena, const StageState *stage, const Holdings *holdings,
                              const Unit *unit)
{
    const Group *group = &stage->groups.items[unit->group];
    const Object *labels = packing_of(stage) == PACK_NONE ? object_get(group->options, "param_names") : NULL;
    const char *label = object_text(object_at(labels, (int64_t)group->members.count));
    Trained *members = NEW_ARRAY(arena, Trained, holdings->count);
    for (size_t i = 0; i < holdings->count; i++) {
        const Holding *holding = &holdings->items[i];
        if (!holding->param->whole || !holding->param->pieces || holding->param->ranks != stage->mp)
            refuse("%s has optimizer state for %s, which is not a tensor of its ranks", stage->saved->file,
                   holding->name);
        members[i] = (Trained){holding->param, holding->name, label, unit->entry, {0}, NULL};
    }
    return members;
}

static void join_group(const Lifter *lifter, Group *group)
{
    const StageState *stage = lifter->stage;
    const size_t *order =
        round_robin_order(lifter->arena, lifter->count, stage->format.round_robin ? stage->dp : 1);
    size_t first = group->members.count;
    for (size_t i = 0; i < lifter->count; i++)
        PUSH(lifter->arena, group->members, lifter->members[i]);
    for (size_t i = 0; i < lifter->count; i++)
        group->members.items[first + order[i]] = lifter->members[i];
}

void stage_lift(const Checkpoint *checkpoint, StageState *stage)
{
    Arena *arena = checkpoint->folder->arena;
    parse_files(arena, stage);
    const Holdings *units = stage->zero ? zero_name_units(checkpoint, stage) : match_units(checkpoint, stage);
    for (int rank = 0; packing_of(stage) == PACK_NONE && rank < stage->mp; rank++)
        deal_masters(&stage->saved[rank], units);
    FOR_EACH(options, stage->saved->groups)
        PUSH(arena, stage->groups, (Group){.options = *options});

    Lifter lifter = {arena, stage, checkpoint->folder->site->options->source.replicas, 0, NULL, 0};
    for (; lifter.unit < stage->saved->units.count; lifter.unit++) {
        const Unit *unit = unit_at(&lifter, 0, 0);
        lifter.members = begin_members(arena, stage, &units[lifter.unit], unit);
        lifter.count = units[lifter.unit].count;
        if (!lifter.count)
            refuse("%s has a flat buffer that holds no parameter", stage->saved->file);
        lift_unit(&lifter);
        join_group(&lifter, &stage->groups.items[unit->group]);
    }
}

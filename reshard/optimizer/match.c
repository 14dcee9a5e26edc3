/* Finding out whose state an optimizer holds, where it does not say. It lists its parameters group by group,
 * each group in the model's order, and leaves out buffers and frozen tensors. */
#include "reshard/family/pattern.h"
#include "reshard/optimizer/state.h"

enum { MAX_STEPS = 1 << 26, NO_GROUP = -1 };

static const char WAY_OUT[] = "list the groups under \"optimizer_groups\", or frozen tensors under "
                              "\"untrained\", in rules=FILE";

typedef struct {
    Arena *arena;
    const Family *family;
    const StageState *stage;
    const Saved *saved;
    Holdings candidates;
    Holdings *units; /* the result */
} Matcher;

static Holdings find_candidates(const Matcher *matcher)
{
    Arena *arena = matcher->arena;
    const OptimizerSource *source = &matcher->stage->source;
    Map buffers = {0};
    const Object *names = object_get(source->set->shards[0].document.root, "buffer_names");
    if (object_is_sequence(names))
        FOR_EACH(name, names->items)
            if (object_text(*name))
                map_set(arena, &buffers, object_text(*name), *name);

    Holdings candidates = {0};
    Map seen = {0};
    FOR_EACH(holding, source->holdings) {
        const Param *param = holding->param;
        if (!param->pieces || !param->pieces[0]->dtype->floating || map_get_at(&seen, param_owner(param)))
            continue;
        map_set_at(arena, &seen, param_owner(param), holding);
        if (!map_get(&buffers, holding->name) &&
            !pattern_match_any(&matcher->family->untrained, param->name, NULL))
            PUSH(arena, candidates, *holding);
    }
    return candidates;
}

static const Shape *candidate_shape(const Matcher *matcher, size_t index)
{
    return &matcher->candidates.items[index].param->pieces[0]->shape;
}

/* ---- By the names that torch keeps if it was given them ---- */

static const Holding *find_unwrapped(const Map *by_name, const char *name)
{
    static const char *const wrappers[] = {"module.", "_orig_mod."};
    const Holding *found = NULL;
    while (name && !(found = map_get(by_name, name))) {
        const char *rest = NULL;
        for (size_t i = 0; i < COUNT_OF(wrappers); i++)
            if (!strncmp(name, wrappers[i], strlen(wrappers[i])))
                rest = name + strlen(wrappers[i]);
        name = rest;
    }
    return found;
}

static bool match_names(Matcher *matcher)
{
    const Saved *saved = matcher->saved;
    Map by_name = holdings_by_name(matcher->arena, &matcher->stage->source.holdings);
    Holdings found = {0};
    FOR_EACH(group, saved->groups) {
        const Object *names = object_get(*group, "param_names");
        for (size_t i = 0; i < object_get(*group, "params")->items.count; i++) {
            const Holding *holding = find_unwrapped(&by_name, object_text(object_at(names, (int64_t)i)));
            if (!holding || !holding->param->pieces)
                return false;
            PUSH(matcher->arena, found, *holding);
        }
    }
    for (size_t i = 0; i < found.count; i++)
        PUSH(matcher->arena, matcher->units[i], found.items[i]);
    return true;
}

/* ---- By shapes ---- */

/* NULL if the unit has nothing to tell it by. */
static const Shape *unit_shape(const Unit *unit)
{
    const Tensor *largest = object_as_tensor(unit->master);
    if (!largest && unit->entry)
        FOR_EACH(member, unit->entry->members) {
            const Tensor *tensor = object_as_tensor(member->value);
            if (tensor && tensor->shape.axes &&
                (!largest || shape_elements(&tensor->shape) > shape_elements(&largest->shape)))
                largest = tensor;
        }
    return largest ? &largest->shape : NULL;
}

typedef struct {
    const Shape **shapes;  /* by unit */
    size_t *first, *last;  /* by unit: the candidates between which its own must lie */
    const Unit **claimant; /* by candidate */
    size_t steps;
} Bounds;

/* Gives each unit of [begin, end) the earliest candidate it can have, or with `backward` the latest. */
static void embed(const Matcher *matcher, Bounds *bounds, size_t begin, size_t end, bool backward)
{
    size_t count = matcher->candidates.count;
    for (size_t done = 0, passed = 0; done < end - begin; passed++, bounds->steps++) {
        size_t unit = backward ? end - 1 - done : begin + done;
        const Shape *shape = bounds->shapes[unit];
        if (passed == count)
            refuse(
                "%s: the optimizer's state %zu, of shape %s, fits no parameter in the model's order, as is "
                "the case with factored moments",
                matcher->saved->file, unit, shape ? shape_text(matcher->arena, shape) : "unknown");
        size_t candidate = backward ? count - 1 - passed : passed;
        const Unit *claimant = bounds->claimant[candidate];
        if (claimant ? claimant != &matcher->saved->units.items[unit]
                     : shape && !shape_equal(shape, candidate_shape(matcher, candidate)))
            continue;
        (backward ? bounds->last : bounds->first)[unit] = candidate;
        done++;
    }
}

/* A unit whose earliest and latest candidates are one has it for certain, which leaves the others fewer. */
static bool settle_some(Matcher *matcher, Bounds *bounds)
{
    const Units *units = &matcher->saved->units;
    bool settled = false;
    for (size_t begin = 0, end = 0; begin < units->count; begin = end) {
        if (bounds->steps > MAX_STEPS)
            refuse("%s has too many parameter groups to match by shapes; %s", matcher->saved->file, WAY_OUT);
        while (end < units->count && units->items[end].group == units->items[begin].group)
            end++;
        embed(matcher, bounds, begin, end, false);
        embed(matcher, bounds, begin, end, true);
        for (size_t i = begin; i < end; i++) {
            if (matcher->units[i].count || bounds->first[i] != bounds->last[i])
                continue;
            bounds->claimant[bounds->first[i]] = &units->items[i];
            PUSH(matcher->arena, matcher->units[i], matcher->candidates.items[bounds->first[i]]);
            settled = true;
        }
    }
    return settled;
}

static void match_shapes(Matcher *matcher)
{
    Arena *arena = matcher->arena;
    size_t count = matcher->saved->units.count;
    if (!count)
        return;
    if (!matcher->candidates.items)
        refuse("%s has an optimizer, but no parameter that it could train", matcher->saved->file);
    Bounds bounds = {NEW_ARRAY(arena, const Shape *, count), NEW_ARRAY(arena, size_t, count),
                     NEW_ARRAY(arena, size_t, count),
                     NEW_ARRAY(arena, const Unit *, matcher->candidates.count), 0};
    for (size_t i = 0; i < count; i++)
        bounds.shapes[i] = unit_shape(&matcher->saved->units.items[i]);
    while (settle_some(matcher, &bounds))
        continue;
    for (size_t i = 0; i < count; i++)
        if (!matcher->units[i].count)
            refuse("%s: the optimizer's state matches the parameters in more than one way, as its state %zu "
                   "could belong to %s or to %s; %s",
                   matcher->saved->file, i, matcher->candidates.items[bounds.first[i]].param->name,
                   matcher->candidates.items[bounds.last[i]].param->name, WAY_OUT);
}

/* ---- By a rule that puts each parameter in a group ---- */

typedef int Grouping(const Family *family, const Param *param);

static int as_the_rules_say(const Family *family, const Param *param)
{
    FOR_EACH(patterns, family->optimizer_groups)
        if (pattern_match_any(patterns, param->name, NULL))
            return (int)(patterns - family->optimizer_groups.items);
    return NO_GROUP;
}

static int all_together(const Family *family, const Param *param)
{
    (void)family, (void)param;
    return 0;
}

static int matrices_first(const Family *family, const Param *param)
{
    (void)family;
    return param->pieces[0]->shape.axes < 2;
}

static int vectors_first(const Family *family, const Param *param)
{
    return !matrices_first(family, param);
}

static bool fills(const Matcher *matcher, size_t unit, const Holdings *members)
{
    int64_t needed = 0;
    int64_t stored = 0;
    FOR_EACH(member, *members)
        needed += shape_elements(&member->param->pieces[0]->shape);
    for (int dp = 0; dp < matcher->stage->dp; dp++)
        stored += shape_elements(
            &object_as_tensor(saved_at(matcher->stage, dp, 0)->units.items[unit].master)->shape);
    return stored == needed;
}

static bool is_halved(const Matcher *matcher)
{
    return matcher->family->halves_first_group && matcher->saved->groups.count == HALVED_GROUPS;
}

/* NULL unless the groups come out as the optimizer has them, empty ones aside. */
static Holdings *apply_grouping(const Matcher *matcher, Grouping *grouping)
{
    Arena *arena = matcher->arena;
    size_t count = matcher->family->optimizer_groups.count + HALVED_GROUPS;
    Holdings *groups = NEW_ARRAY(arena, Holdings, count);
    FOR_EACH(candidate, matcher->candidates) {
        int group = grouping(matcher->family, candidate->param);
        if (group != NO_GROUP)
            PUSH(arena, groups[group], *candidate);
    }
    if (is_halved(matcher) && !groups[2].count) {
        size_t half = groups[0].count / 2;
        groups[2] = groups[1];
        groups[1] = (Holdings){groups[0].items + half, groups[0].count - half, 0};
        groups[0].count = half;
    }

    const Units *saved = &matcher->saved->units;
    bool is_packed = packing_of(matcher->stage) != PACK_NONE;
    Holdings *units = NEW_ARRAY(arena, Holdings, saved->count);
    size_t next = 0;
    for (const Holdings *group = groups; group < groups + count; group++) {
        size_t needed = is_packed ? group->count > 0 : group->count;
        if (!needed)
            continue;
        if (needed > saved->count - next ||
            saved->items[next].group != saved->items[next + needed - 1].group ||
            (next && saved->items[next].group == saved->items[next - 1].group) ||
            (is_packed && !fills(matcher, next, group)))
            return NULL;
        for (size_t i = 0; i < group->count; i++)
            PUSH(arena, units[is_packed ? next : next + i], group->items[i]);
        next += needed;
    }
    return next == saved->count ? units : NULL;
}

/* A flat group tells only its length, so the usual ways of grouping are tried. */
static Holdings *match_lengths(const Matcher *matcher)
{
    if (matcher->saved->units.count == 1)
        return apply_grouping(matcher, all_together);
    Holdings *one = apply_grouping(matcher, matrices_first);
    Holdings *other = apply_grouping(matcher, vectors_first);
    if (one && other)
        return NULL;
    return one ? one : other;
}

Holdings *match_units(const Checkpoint *checkpoint, const StageState *stage)
{
    Arena *arena = checkpoint->folder->arena;
    Matcher matcher = {arena, checkpoint->family, stage, stage->saved, {0}, NULL};
    matcher.candidates = find_candidates(&matcher);
    matcher.units = NEW_ARRAY(arena, Holdings, stage->saved->units.count);
    bool is_packed = packing_of(stage) != PACK_NONE;
    if (!is_packed && match_names(&matcher))
        return matcher.units;

    if (checkpoint->family->optimizer_groups.count) {
        if (!(matcher.units = apply_grouping(&matcher, as_the_rules_say)))
            refuse(
                "%s: the optimizer's groups are not of the sizes that \"optimizer_groups\" gives them; mend "
                "that in rules=FILE",
                stage->saved->file);
    } else if (!is_packed && !is_halved(&matcher)) {
        match_shapes(&matcher);
    } else if (!(matcher.units = match_lengths(&matcher))) {
        refuse("%s: nothing tells which parameters the optimizer's flat groups hold; %s", stage->saved->file,
               WAY_OUT);
    }
    return matcher.units;
}

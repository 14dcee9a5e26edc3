/* Finding out whose state an optimizer holds, where it does not say. It lists its parameters group by group,
 * each group in the model's order, and leaves out buffers and frozen tensors. */
#include "reshard/base/pattern.h"
#include "reshard/optimizer/state.h"

enum { MAX_STEPS = 1 << 26, NO_GROUP = -1 };

static const char WAY_OUT[] = "list the groups under \"optimizer_groups\", or frozen tensors under "
                              "\"untrained\", in rules=FILE";

typedef struct {
    Arena *arena;
    const Family *family;
    const StageState *stage;
    const Saved *saved;
    NamedParams candidates;
    NamedParams *indices; /* the result */
    int64_t expert_limit; /* of a group's elements, if experts have groups of their own; else 0 */
} Matcher;

static NamedParams find_candidates(const Matcher *matcher)
{
    Arena *arena = matcher->arena;
    const OptimizerSource *source = &matcher->stage->source;
    Map buffers = {0};
    buffer_names_add(arena, &buffers, model_file_of(matcher->stage));

    NamedParams candidates = {0};
    Map seen = {0};
    FOR_EACH(named, source->params) {
        const Param *param = named->param;
        if (!param->value.pieces || !param->value.pieces[0]->dtype->floating ||
            map_get_at(&seen, param_owner(param)))
            continue;
        map_set_at(arena, &seen, param_owner(param), named);
        if (!map_get(&buffers, named->name) &&
            !pattern_match_any(&matcher->family->untrained, param->name, NULL))
            PUSH(arena, candidates, *named);
    }
    return candidates;
}

static const Shape *candidate_shape(const Matcher *matcher, size_t index)
{
    return &matcher->candidates.items[index].param->value.pieces[0]->shape;
}

/* ---- By the names that torch keeps if it was given them ---- */

static const NamedParam *find_unwrapped(const Map *by_name, const char *name)
{
    static const char *const wrappers[] = {"module.", "_orig_mod."};
    const NamedParam *found = NULL;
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
    Map by_name = params_by_name(matcher->arena, &matcher->stage->source.params);
    NamedParams found = {0};
    FOR_EACH(group, saved->groups) {
        const Object *names = object_get(*group, "param_names");
        for (size_t i = 0; i < object_get(*group, "params")->items.count; i++) {
            const NamedParam *named = find_unwrapped(&by_name, object_text(object_at(names, (int64_t)i)));
            if (!named || !named->param->value.pieces)
                return false;
            PUSH(matcher->arena, found, *named);
        }
    }
    for (size_t i = 0; i < found.count; i++)
        PUSH(matcher->arena, matcher->indices[i], found.items[i]);
    return true;
}

/* ---- By shapes ---- */

/* NULL if the index has no tensor to match it by. */
static const Shape *index_shape(const Index *index)
{
    const Tensor *largest = object_as_tensor(index->master);
    if (!largest && index->entry)
        FOR_EACH(member, index->entry->members) {
            const Tensor *tensor = object_as_tensor(member->value);
            if (tensor && tensor->shape->axes &&
                (!largest || shape_elements(tensor->shape) > shape_elements(largest->shape)))
                largest = tensor;
        }
    return largest ? largest->shape : NULL;
}

typedef struct {
    const Shape **shapes;   /* by index */
    size_t *first, *last;   /* by index: the candidates between which its own must lie */
    const Index **claimant; /* by candidate */
    size_t steps;
} Bounds;

static const Object *options_of(const Matcher *matcher, size_t index)
{
    return matcher->saved->groups.items[matcher->saved->indices.items[index].group];
}

static bool may_train(const Matcher *matcher, const Bounds *bounds, size_t index, size_t candidate)
{
    const Shape *shape = bounds->shapes[index];
    bool is_expert = matcher->candidates.items[candidate].param->is_expert;
    return (!shape || shape_equal(shape, candidate_shape(matcher, candidate))) &&
           (!matcher->expert_limit || is_expert == group_is_of_experts(options_of(matcher, index)));
}

/* Where the indices from `begin` on stop following the model's order: at the end of their group, unless that
 * is a group of experts that was closed for being full. */
static size_t end_of_run(const Matcher *matcher, const Bounds *bounds, size_t begin)
{
    const Indices *indices = &matcher->saved->indices;
    int64_t room = matcher->expert_limit;
    size_t end = begin;
    for (; end < indices->count; end++) {
        int64_t elements = bounds->shapes[end] ? shape_elements(bounds->shapes[end]) : 0;
        if (end > begin && indices->items[end].group != indices->items[end - 1].group) {
            if (!matcher->expert_limit || elements <= room ||
                !group_is_of_experts(options_of(matcher, end)) ||
                !group_options_equal(options_of(matcher, end), options_of(matcher, begin), true))
                break;
            room = matcher->expert_limit;
        }
        room = elements < room ? room - elements : 0;
    }
    return end;
}

/* Gives each index of [begin, end) the earliest candidate it can have, or with `backward` the latest. */
static void embed(const Matcher *matcher, Bounds *bounds, size_t begin, size_t end, bool backward)
{
    size_t count = matcher->candidates.count;
    for (size_t done = 0, passed = 0; done < end - begin; passed++, bounds->steps++) {
        size_t index = backward ? end - 1 - done : begin + done;
        const Shape *shape = bounds->shapes[index];
        if (passed == count)
            refuse(
                "%s: the optimizer's state %zu, of shape %s, fits no parameter in the model's order, as is "
                "the case with factored moments",
                matcher->saved->file, index, shape ? shape_text(matcher->arena, shape) : "unknown");
        size_t candidate = backward ? count - 1 - passed : passed;
        const Index *claimant = bounds->claimant[candidate];
        if (claimant ? claimant != &matcher->saved->indices.items[index]
                     : !may_train(matcher, bounds, index, candidate))
            continue;
        (backward ? bounds->last : bounds->first)[index] = candidate;
        done++;
    }
}

/* An index whose earliest and latest candidates are one has it for certain, which leaves the others fewer. */
static bool settle_some(Matcher *matcher, Bounds *bounds)
{
    const Indices *indices = &matcher->saved->indices;
    bool settled = false;
    for (size_t begin = 0, end = 0; begin < indices->count; begin = end) {
        if (bounds->steps > MAX_STEPS)
            refuse("%s has too many parameter groups to match by shapes; %s", matcher->saved->file, WAY_OUT);
        end = end_of_run(matcher, bounds, begin);
        embed(matcher, bounds, begin, end, false);
        embed(matcher, bounds, begin, end, true);
        for (size_t i = begin; i < end; i++) {
            if (matcher->indices[i].count || bounds->first[i] != bounds->last[i])
                continue;
            bounds->claimant[bounds->first[i]] = &indices->items[i];
            PUSH(matcher->arena, matcher->indices[i], matcher->candidates.items[bounds->first[i]]);
            settled = true;
        }
    }
    return settled;
}

static void match_shapes(Matcher *matcher)
{
    Arena *arena = matcher->arena;
    size_t count = matcher->saved->indices.count;
    if (!count)
        return;
    if (!matcher->candidates.items)
        refuse("%s has an optimizer, but no parameter that it could train", matcher->saved->file);
    Bounds bounds = {NEW_ARRAY(arena, const Shape *, count), NEW_ARRAY(arena, size_t, count),
                     NEW_ARRAY(arena, size_t, count),
                     NEW_ARRAY(arena, const Index *, matcher->candidates.count), 0};
    for (size_t i = 0; i < count; i++)
        bounds.shapes[i] = index_shape(&matcher->saved->indices.items[i]);
    while (settle_some(matcher, &bounds))
        continue;
    for (size_t i = 0; i < count; i++)
        if (!matcher->indices[i].count)
            refuse("%s: the optimizer's state matches the parameters in more than one way, as its state %zu "
                   "could belong to %s or to %s; %s",
                   matcher->saved->file, i, matcher->candidates.items[bounds.first[i]].param->name,
                   matcher->candidates.items[bounds.last[i]].param->name, WAY_OUT);
}

/* ---- By a rule that puts each parameter in a group ---- */

typedef enum { AS_THE_RULES_SAY, ALL_TOGETHER, MATRICES_FIRST, VECTORS_FIRST } Grouping;

static int group_of(const Family *family, Grouping grouping, const Param *param)
{
    if (grouping == ALL_TOGETHER)
        return 0;
    if (grouping != AS_THE_RULES_SAY) {
        bool is_matrix = param->value.pieces[0]->shape.axes >= 2;
        return is_matrix == (grouping == MATRICES_FIRST) ? 0 : 1;
    }
    FOR_EACH(patterns, family->optimizer_groups)
        if (pattern_match_any(patterns, param->name, NULL))
            return (int)(patterns - family->optimizer_groups.items);
    return NO_GROUP;
}

static bool fills(const Matcher *matcher, size_t index, const NamedParams *members)
{
    int64_t needed = 0;
    int64_t stored = 0;
    FOR_EACH(member, *members)
        needed += shape_elements(&member->param->value.pieces[0]->shape);
    for (int dp = 0; dp < matcher->stage->dp; dp++)
        stored += shape_elements(
            object_as_tensor(saved_at(matcher->stage, dp, 0)->indices.items[index].master)->shape);
    return stored == needed;
}

static bool is_halved(const Matcher *matcher)
{
    return matcher->family->halves_first_group && matcher->saved->groups.count == HALVED_GROUPS;
}

/* NULL unless the groups come out as the optimizer has them, empty ones aside. */
static NamedParams *apply_grouping(const Matcher *matcher, Grouping grouping)
{
    Arena *arena = matcher->arena;
    size_t count = matcher->family->optimizer_groups.count + HALVED_GROUPS;
    NamedParams *groups = NEW_ARRAY(arena, NamedParams, count);
    FOR_EACH(candidate, matcher->candidates) {
        int group = group_of(matcher->family, grouping, candidate->param);
        if (group != NO_GROUP)
            PUSH(arena, groups[group], *candidate);
    }
    if (is_halved(matcher) && !groups[2].count) {
        size_t half = groups[0].count / 2;
        groups[2] = groups[1];
        groups[1] = (NamedParams){groups[0].items + half, groups[0].count - half, 0};
        groups[0].count = half;
    }

    const Indices *saved = &matcher->saved->indices;
    bool is_packed = packing_of(matcher->stage) != PACK_NONE;
    NamedParams *indices = NEW_ARRAY(arena, NamedParams, saved->count);
    size_t next = 0;
    for (const NamedParams *group = groups; group < groups + count; group++) {
        size_t needed = is_packed ? group->count > 0 : group->count;
        if (!needed)
            continue;
        if (needed > saved->count - next ||
            saved->items[next].group != saved->items[next + needed - 1].group ||
            (next && saved->items[next].group == saved->items[next - 1].group) ||
            (is_packed && !fills(matcher, next, group)))
            return NULL;
        for (size_t i = 0; i < group->count; i++)
            PUSH(arena, indices[is_packed ? next : next + i], group->items[i]);
        next += needed;
    }
    return next == saved->count ? indices : NULL;
}

/* A flat group records only its length, so the usual ways of grouping are tried. */
static NamedParams *match_lengths(const Matcher *matcher)
{
    if (matcher->saved->indices.count == 1)
        return apply_grouping(matcher, ALL_TOGETHER);
    NamedParams *one = apply_grouping(matcher, MATRICES_FIRST);
    NamedParams *other = apply_grouping(matcher, VECTORS_FIRST);
    if (one && other)
        return NULL;
    return one ? one : other;
}

static int64_t find_expert_limit(Arena *arena, const Model *model, const Saved *saved)
{
    FOR_EACH(options, saved->groups)
        if (model->has_expert_files && group_is_of_experts(*options)) {
            Facts facts = model_facts(arena, model);
            return expert_group_limit(&facts);
        }
    return 0;
}

NamedParams *match_params(Arena *arena, const Model *model, StageState *stage)
{
    Matcher matcher = {arena, model->family, stage, stage->saved,
                       .expert_limit = find_expert_limit(arena, model, stage->saved)};
    matcher.candidates = find_candidates(&matcher);
    matcher.indices = NEW_ARRAY(arena, NamedParams, stage->saved->indices.count);
    bool is_packed = packing_of(stage) != PACK_NONE;
    if (!is_packed && match_names(&matcher))
        return matcher.indices;

    if (model->family->optimizer_groups.count) {
        if (!(matcher.indices = apply_grouping(&matcher, AS_THE_RULES_SAY)))
            refuse(
                "%s: the optimizer's groups are not of the sizes that \"optimizer_groups\" gives them; fix "
                "that in rules=FILE",
                stage->saved->file);
    } else if (!is_packed && !is_halved(&matcher)) {
        match_shapes(&matcher);
    } else if (!(matcher.indices = match_lengths(&matcher))) {
        refuse("%s: no file records which parameters the optimizer's flat groups hold; %s",
               stage->saved->file, WAY_OUT);
    }
    return matcher.indices;
}

/* Which state a stage of a view gets. */
#include "reshard/optimizer/state.h"

static bool same_params(const NamedParams *a, const NamedParams *b)
{
    for (size_t i = 0; a->count == b->count && i < a->count; i++)
        if (param_owner(a->items[i].param) != param_owner(b->items[i].param) ||
            strcmp(a->items[i].name, b->items[i].name) != 0)
            return false;
    return a->count == b->count;
}

static bool same_pieces(const Plan *plan, const StageState *origin)
{
    if (plan->sizes.mp != origin->mp || (origin->source.partitions && plan->sizes.dp != origin->dp))
        return false;
    FOR_EACH(named, origin->source.params) {
        const Param *param = named->param;
        Cut cut = *plan->cuts[param->index];
        if (cut.resize && cut.resize == param->value.whole->shape.size[cut.vocab_axis])
            cut.resize = 0;
        if (!cut_equal(&cut, param->cut))
            return false;
    }
    return true;
}

static bool has_copy(const StageState *origin)
{
    FOR_EACH(group, origin->groups)
        FOR_EACH(member, group->members)
            if (member->is_copy)
                return true;
    return false;
}

/* A later stage updates only part of its copy of a tied module, so a view that changes anything takes the
 * first's. */
static bool has_stale_copy(const Plan *plan, const StageState *origin)
{
    bool changes_nothing =
        plan->sizes.pp == plan->model->sizes.pp && !plan->view.stage_bounds && same_pieces(plan, origin);
    return !origin->optimizer->problem && !changes_nothing && has_copy(origin);
}

/* ---- A stage that holds other parameters than any of the source's ---- */

static Trained renamed(Arena *arena, Trained trained, const char *name)
{
    if (trained.label) {
        size_t size = strlen(trained.label);
        size_t old = strlen(trained.name);
        bool has_prefix = size >= old && !strcmp(trained.label + size - old, trained.name);
        trained.label =
            arena_printf(arena, "%.*s%s", has_prefix ? (int)(size - old) : 0, trained.label, name);
    }
    trained.name = name;
    return trained;
}

static void halve_first_group(Arena *arena, Group *groups)
{
    size_t half = groups[0].members.count / 2;
    for (size_t i = half; i < groups[0].members.count; i++)
        PUSH(arena, groups[1].members, groups[0].members.items[i]);
    groups[0].members.count = half;
}

static Groups regroup(Plan *plan, const OptimizerTarget *target)
{
    Arena *arena = plan->arena;
    const Optimizer *optimizer = target->origin->optimizer;
    Groups all = {0};
    Map by_shared = {0};
    Map seen = {0};
    FOR_EACH(shared, optimizer->groups)
        PUSH(arena, all, (Group){.options = shared_example(*shared)->options, .shared = *shared});
    bool halves = plan->model->family->halves_first_group && all.count == HALVED_GROUPS;
    for (size_t i = 0, first = 0; i < all.count; i++) {
        if (!(halves && i == 1) && !expert_group_continues(plan, optimizer, i))
            first = i;
        map_set_at(arena, &by_shared, all.items[i].shared, &all.items[first]);
    }
    FOR_EACH(named, target->params) {
        Trained *trained = map_get_at(&optimizer->trained, param_owner(named->param));
        if (!trained || map_get_at(&seen, trained))
            continue;
        map_set_at(arena, &seen, trained, trained);
        Group *group = map_get_at(&by_shared, trained->group);
        PUSH(arena, group->members, renamed(arena, *trained, named->name));
    }
    if (halves)
        halve_first_group(arena, all.items);

    Groups groups = {0};
    FOR_EACH(group, all)
        if (group->members.count || (target->keeps_empty_groups && packing_of(target->origin) == PACK_NONE))
            PUSH(arena, groups, *group);
    optimizer_check(grouping_problem(arena, optimizer, &groups, halves));
    return expert_groups_divide(plan, &groups);
}

/* Parameters that share a flat buffer must have the same kinds of state. */
static void check_packable(const Plan *plan, const Group *group)
{
    const Trained *first = group->members.items;
    FOR_EACH(member, group->members) {
        const Param *owner = param_owner(first->param);
        bool is_alike = param_owner(member->param)->state.count == owner->state.count;
        FOR_EACH(state, owner->state) {
            const State *other = param_state(member->param, state->key);
            is_alike &= other && other->value.whole->dtype == state->value.whole->dtype &&
                        other->is_unsplit == state->is_unsplit;
        }
        if (!is_alike)
            optimizer_refuse("%s: %s and %s have different kinds of optimizer state", plan->model->label,
                             first->name, member->name);
    }
}

static NamedParams find_frozen(Arena *arena, const OptimizerTarget *target)
{
    NamedParams frozen = {0};
    Map seen = {0};
    FOR_EACH(named, target->params) {
        const Param *owner = param_owner(named->param);
        if (!owner->value.whole || !map_get_at(&target->origin->optimizer->frozen, owner) ||
            map_get_at(&seen, owner))
            continue;
        map_set_at(arena, &seen, owner, named);
        PUSH(arena, frozen, *named);
    }
    return frozen;
}

const StagePlan *optimizer_plan(Plan *plan, const OptimizerTarget *target)
{
    const StageState *origin = target->origin;
    if (!origin || plan->view.drop_optimizer)
        return NULL;
    if (origin->source.partitions && plan->view.dtype)
        refuse("%s has ZeRO state, which a job of another type cannot load; with dtype=, give optimizer=drop",
               plan->model->label);

    StagePlan *stage = NEW(plan->arena, StagePlan);
    bool holds_the_same = same_params(&origin->source.params, &target->params);
    bool is_stale = holds_the_same && has_stale_copy(plan, origin);
    *stage = (StagePlan){plan, origin,
                         holds_the_same && !is_stale && (origin->is_shapeless || same_pieces(plan, origin)),
                         .frozen = find_frozen(plan->arena, target), .experts = target->experts};
    if (stage->is_unchanged)
        return stage;

    optimizer_check(holds_the_same ? origin->problem : origin->optimizer->problem);
    bool is_packed = packing_of(origin) != PACK_NONE;
    if (!same_pieces(plan, origin) || (!holds_the_same && is_packed))
        verdict_apply(plan, &origin->optimizer->verdict);
    if (has_copy(origin))
        optimizer_check(origin->optimizer->conflict);
    stage->groups = holds_the_same ? origin->groups : regroup(plan, target);
    FOR_EACH(group, stage->groups)
        if (is_packed)
            check_packable(plan, group);
    return stage;
}

void optimizer_check_state(Plan *plan, const StageState *stage)
{
    if (!stage)
        return;
    optimizer_check(stage->optimizer->conflict);
    verdict_apply(plan, &stage->optimizer->verdict);
}

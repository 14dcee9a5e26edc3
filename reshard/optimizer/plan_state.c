/* Which state a stage of a view gets. */
#include "reshard/optimizer/state.h"

static void refuse_problem(const char *problem)
{
    if (problem)
        refuse("%s; or leave the optimizer's state out with optimizer=drop", problem);
}

static bool same_holdings(const Holdings *a, const Holdings *b)
{
    for (size_t i = 0; a->count == b->count && i < a->count; i++)
        if (param_owner(a->items[i].param) != param_owner(b->items[i].param) ||
            strcmp(a->items[i].name, b->items[i].name) != 0)
            return false;
    return a->count == b->count;
}

static bool same_pieces(const Plan *plan, const StageState *like)
{
    if (plan->sizes.mp != like->mp || (like->zero && plan->sizes.dp != like->dp))
        return false;
    FOR_EACH(holding, like->source.holdings) {
        const Param *param = holding->param;
        Cut cut = plan->cuts[param->index];
        if (cut.resize && cut.resize == param->whole->shape.size[cut.axis])
            cut.resize = 0;
        if (!cut_equal(&cut, &param->cut))
            return false;
    }
    return true;
}

/* A later stage updates only part of its copy of a tied module, so a view that changes anything takes the
 * first's. */
static bool has_stale_copy(const Plan *plan, const StageState *like)
{
    if (like->optimizer->problem ||
        (plan->sizes.pp == plan->checkpoint->sizes.pp && !plan->view.stage_bounds && same_pieces(plan, like)))
        return false;
    FOR_EACH(group, like->groups)
        FOR_EACH(member, group->members)
            if (map_get_at(&like->optimizer->trained, param_owner(member->param)) != member)
                return true;
    return false;
}

/* The stage's own groups, since a copy need not be in the group of the first. */
static Groups with_first_copies(Arena *arena, const StageState *like)
{
    Groups groups = {0};
    FOR_EACH(own, like->groups) {
        Group group = {.options = own->options};
        FOR_EACH(member, own->members) {
            Trained first =
                *(const Trained *)map_get_at(&like->optimizer->trained, param_owner(member->param));
            first.name = member->name;
            first.label = member->label;
            PUSH(arena, group.members, first);
        }
        PUSH(arena, groups, group);
    }
    return groups;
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

static Groups regroup(const Plan *plan, const OptimizerTarget *target)
{
    Arena *arena = plan->arena;
    const Optimizer *optimizer = target->like->optimizer;
    Groups all = {0};
    Map by_shared = {0};
    Map seen = {0};
    FOR_EACH(shared, optimizer->groups)
        PUSH(arena, all, (Group){.options = shared_example(*shared)->options, .shared = *shared});
    bool halves = plan->checkpoint->family->halves_first_group && all.count == HALVED_GROUPS;
    FOR_EACH(group, all)
        map_set_at(arena, &by_shared, group->shared, halves && group == all.items + 1 ? all.items : group);
    FOR_EACH(holding, target->holdings) {
        Trained *trained = map_get_at(&optimizer->trained, param_owner(holding->param));
        if (!trained || map_get_at(&seen, trained))
            continue;
        map_set_at(arena, &seen, trained, trained);
        Group *group = map_get_at(&by_shared, trained->group);
        PUSH(arena, group->members, renamed(arena, *trained, holding->name));
    }
    if (halves)
        halve_first_group(arena, all.items);

    Groups groups = {0};
    FOR_EACH(group, all)
        if (group->members.count || (target->keeps_empty_groups && packing_of(target->like) == PACK_NONE))
            PUSH(arena, groups, *group);
    refuse_problem(grouping_problem(arena, optimizer, &groups, halves));
    return groups;
}

/* Parameters that share a flat buffer must have the same kinds of state. */
static void check_packable(const Plan *plan, const Group *group)
{
    const Trained *first = group->members.items;
    FOR_EACH(member, group->members) {
        bool is_alike = member->slots.count == first->slots.count;
        FOR_EACH(slot, first->slots) {
            const Slot *other = trained_slot(member, slot->key);
            is_alike &= other && other->whole->dtype == slot->whole->dtype;
        }
        if (!is_alike)
            refuse_problem(arena_printf(plan->arena, "%s: %s and %s have different kinds of optimizer state",
                                        plan->checkpoint->folder->label, first->name, member->name));
    }
}

static Holdings find_frozen(Arena *arena, const OptimizerTarget *target)
{
    Holdings frozen = {0};
    Map seen = {0};
    FOR_EACH(holding, target->holdings) {
        const Param *owner = param_owner(holding->param);
        if (!owner->whole || !map_get_at(&target->like->optimizer->frozen, owner) || map_get_at(&seen, owner))
            continue;
        map_set_at(arena, &seen, owner, holding);
        PUSH(arena, frozen, *holding);
    }
    return frozen;
}

const StagePlan *optimizer_plan(Plan *plan, const OptimizerTarget *target)
{
    const StageState *like = target->like;
    if (!like || plan->view.drop_optimizer)
        return NULL;
    if (like->zero && plan->view.dtype)
        refuse("%s has ZeRO state, which a job of another type cannot load; with dtype=, give optimizer=drop",
               plan->checkpoint->folder->label);

    StagePlan *stage = NEW(plan->arena, StagePlan);
    bool holds_the_same = same_holdings(&like->source.holdings, &target->holdings);
    bool is_stale = holds_the_same && has_stale_copy(plan, like);
    *stage = (StagePlan){plan, like,
                         holds_the_same && !is_stale && (like->is_shapeless || same_pieces(plan, like)),
                         .frozen = find_frozen(plan->arena, target)};
    if (!stage->is_unchanged) {
        refuse_problem(holds_the_same ? like->problem : like->optimizer->problem);
        if (holds_the_same)
            stage->groups = is_stale ? with_first_copies(plan->arena, like) : like->groups;
        else
            stage->groups = regroup(plan, target);
        FOR_EACH(group, stage->groups)
            if (packing_of(like) != PACK_NONE)
                check_packable(plan, group);
    }
    if (like->zero)
        zero_place(plan, stage, target->stage);
    return stage;
}

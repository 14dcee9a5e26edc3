/* DeepSpeed's groups of experts: {"moe": True, "name": "ep_size_4"}. It closes such a group before it grows
 * past a number of elements, and opens another like it, so their number depends on how many experts a rank
 * has.
 */
#include <inttypes.h>

#include "reshard/base/pattern.h"
#include "reshard/optimizer/state.h"

bool group_is_of_experts(const Object *options)
{
    return value_is_true(object_get(options, "moe"));
}

Team group_team(const Object *options, Team experts, int dp)
{
    return experts.count && group_is_of_experts(options) ? experts : (Team){0, 1, dp};
}

Team index_team(const StageState *stage, size_t index)
{
    const Saved *saved = stage->saved;
    return group_team(saved->groups.items[saved->indices.items[index].group], stage->source.experts,
                      stage->dp);
}

static int64_t named_ep(const Object *options)
{
    Match match;
    const char *name = group_is_of_experts(options) ? object_text(object_get(options, "name")) : NULL;
    return name && pattern_match("ep_size_{ep}", name, &match) ? match_number(&match, "ep") : 0;
}

int expert_groups_ep(Arena *arena, const ShardSet *set, bool is_zero)
{
    if (!is_zero && object_is_none(optimizer_in(set, 0)))
        return 0;
    Saved saved = saved_parse(arena, set, 0, is_zero);
    int64_t ep = 0;
    FOR_EACH(options, saved.groups) {
        int64_t own = named_ep(*options);
        if (own > MAX_RANKS || (own && ep && own != ep))
            refuse("%s has layers of different expert-parallel sizes (%" PRId64 " and %" PRId64
                   "), whose optimizer state ckptfs cannot read; give optimizer=drop",
                   saved.file, ep, own);
        ep = own ? own : ep;
    }
    return (int)ep;
}

/* ---- At another expert-parallel size ---- */

static int64_t elements_of(const Trained *member)
{
    return shape_elements(&member->param->value.whole->shape);
}

static int64_t group_elements(const Group *group)
{
    int64_t elements = 0;
    FOR_EACH(member, group->members)
        elements += elements_of(member);
    return elements;
}

int64_t expert_group_limit(Facts *facts)
{
    int64_t limit = facts_count(facts, "$expert_group_size");
    return limit ? limit : INT64_MAX;
}

bool expert_group_continues(Plan *plan, const Optimizer *optimizer, size_t index)
{
    const Group *group = shared_example(optimizer->groups.items[index]);
    if (!plan->model->has_expert_files || !group_is_of_experts(group->options) || !group->members.count)
        return false;
    const Group *before = index ? shared_example(optimizer->groups.items[index - 1]) : NULL;
    bool continues = before && group_options_equal(before->options, group->options, true);
    int64_t limit = expert_group_limit(&plan->facts);
    if (group_elements(group) > limit ||
        (continues && group_elements(before) + elements_of(group->members.items) <= limit))
        optimizer_refuse("%s: the job did not close its groups of experts at %" PRId64
                         " elements, so those of another ep= are unknown; give its max_group_size "
                         "as the fact `$expert_group_size` in rules=FILE",
                         optimizer->first->saved->file, limit);
    return continues;
}

static void add_divided(Plan *plan, const Group *group, Groups *groups)
{
    Arena *arena = plan->arena;
    Object *options = object_clone(arena, group->options, NULL);
    if (named_ep(options))
        object_set(arena, options, "name",
                   object_string(arena, arena_printf(arena, "ep_size_%d", plan->sizes.ep)));
    const Group empty = {.options = options, .shared = group->shared};
    int64_t limit = expert_group_limit(&plan->facts);
    int64_t elements = 0;
    PUSH(arena, *groups, empty);
    FOR_EACH(member, group->members) {
        if (elements && elements + elements_of(member) > limit) {
            PUSH(arena, *groups, empty);
            elements = 0;
        }
        elements += elements_of(member);
        PUSH(arena, groups->items[groups->count - 1].members, *member);
    }
}

Groups expert_groups_divide(Plan *plan, const Groups *groups)
{
    Groups divided = {0};
    FOR_EACH(group, *groups)
        if (plan->model->has_expert_files && group_is_of_experts(group->options))
            add_divided(plan, group, &divided);
        else
            PUSH(plan->arena, divided, *group);
    return divided;
}

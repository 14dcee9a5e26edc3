/* Making one optimizer of those of all stages. A stage may lack the groups that would be empty on it, so
 * groups are matched by their options, and their order by what each stage lists after what. */
#include "reshard/optimizer/state.h"

enum { MAX_GROUPS_MERGED = 256 };

/* ---- Which groups are one ---- */

/* A fused optimizer counts its steps in each group, but not in an empty one. */
static bool has_options_of(const Object *options, const Object *other, bool compares_steps)
{
    FOR_EACH(member, other->members) {
        const char *key = object_text(member->key) ? object_text(member->key) : "";
        bool is_option = strcmp(key, "params") != 0 && strcmp(key, "param_names") != 0 &&
                         (compares_steps || strcmp(key, "step") != 0);
        if (is_option && !object_equal(member->value, object_find(options, member->key)))
            return false;
    }
    return true;
}

bool group_options_equal(const Object *a, const Object *b, bool compares_steps)
{
    return has_options_of(a, b, compares_steps) && has_options_of(b, a, compares_steps);
}

static bool is_like(const SharedGroup *shared, const Group *group)
{
    const Group *example = shared_example(shared);
    bool compares_steps = example->members.count && group->members.count;
    return group_options_equal(example->options, group->options, compares_steps);
}

/* The place of the first group like this one from `from` on; the count of groups if there is none. */
static size_t find_like(const Optimizer *optimizer, const Group *group, size_t from)
{
    for (size_t i = from; i < optimizer->groups.count && i < from + MAX_GROUPS_MERGED; i++)
        if (is_like(optimizer->groups.items[i], group))
            return i;
    return optimizer->groups.count;
}

/* Finds one of the stage's groups among the shared ones from `from` on, or inserts it. Returns its place. */
static size_t merge_group(Arena *arena, const StageState *stage, size_t index, size_t from)
{
    Optimizer *optimizer = stage->optimizer;
    const Group *group = &stage->groups.items[index];
    size_t place = find_like(optimizer, group, from);
    if (place == optimizer->groups.count) {
        optimizer->twins += find_like(optimizer, group, 0) < optimizer->groups.count;
        PUSH(arena, optimizer->groups, NULL);
        SharedGroup **at = optimizer->groups.items + (place = from);
        memmove((void *)(at + 1), (void *)at, (optimizer->groups.count - 1 - from) * sizeof(SharedGroup *));
        *at = NEW(arena, SharedGroup);
    }
    SharedGroup *shared = optimizer->groups.items[place];
    if (!shared->stage || (group->members.count && !shared_example(shared)->members.count)) {
        shared->stage = stage;
        shared->index = index;
    }
    return place;
}

/* ---- Entering a stage ---- */

static void add_follower(Arena *arena, SharedGroup *group, const SharedGroup *follower)
{
    size_t count = group->followers.count;
    if (!count || group->followers.items[count - 1] != follower)
        PUSH(arena, group->followers, follower);
}

static bool follows_model(const Group *group, const Map *by_name)
{
    for (size_t i = 1; i < group->members.count; i++)
        if (map_get(by_name, group->members.items[i].name) <
            map_get(by_name, group->members.items[i - 1].name))
            return false;
    return true;
}

static const char *find_problem(Arena *arena, const StageState *stage)
{
    Map by_name = params_by_name(arena, &stage->source.params);
    FOR_EACH(group, stage->groups)
        if (!follows_model(group, &by_name))
            return arena_printf(arena,
                                "%s: the optimizer does not list its parameters in the model's order, so "
                                "their order on other stages is unknown",
                                stage->saved->file);
    return NULL;
}

void stage_enter(Arena *arena, const StageState *stage)
{
    Optimizer *optimizer = stage->optimizer;
    if (!optimizer->first)
        optimizer->first = stage;
    if (!optimizer->sparsest || stage->groups.count < optimizer->sparsest->groups.count)
        optimizer->sparsest = stage;
    const Saved *first = optimizer->first->saved;
    if (!optimizer->conflict && !saved_same_form(first, stage->saved))
        optimizer->conflict =
            arena_printf(arena, "the optimizers of %s and %s are not of one kind; restore the right file",
                         first->file, stage->saved->file);
    if (!optimizer->problem)
        optimizer->problem = optimizer->conflict ? optimizer->conflict : find_problem(arena, stage);

    SharedGroup *previous = NULL;
    for (size_t index = 0, next = 0; index < stage->groups.count; index++) {
        size_t place = merge_group(arena, stage, index, next);
        SharedGroup *shared = optimizer->groups.items[place];
        if (previous)
            add_follower(arena, previous, shared);
        previous = shared;
        next = place + 1;
        FOR_EACH(member, stage->groups.items[index].members) {
            member->group = shared;
            if (!map_get_at(&optimizer->trained, param_owner(member->param)))
                map_set_at(arena, &optimizer->trained, param_owner(member->param), member);
        }
    }
}

const Object *optimizer_group_of(const StageState *stage, const Param *param)
{
    const Trained *trained = stage ? map_get_at(&stage->optimizer->trained, param_owner(param)) : NULL;
    return trained ? shared_example(trained->group)->options : NULL;
}

/* ---- What is certain ---- */

static const char *order_problem(Arena *arena, const Optimizer *optimizer, const Groups *groups)
{
    SharedGroup *last = NULL; /* of `groups`, so far */
    size_t passed = 0;
    Map comes_after = {0};
    FOR_EACH(entry, optimizer->groups) {
        SharedGroup *shared = *entry;
        bool follows = last && map_get_at(&comes_after, shared) == last;
        if (passed < groups->count && groups->items[passed].shared == shared) {
            if (last && !follows)
                return arena_printf(
                    arena,
                    "no stage records the order of the optimizer's group %zu of %s and its group "
                    "%zu of %s; keep their layers apart with stages=",
                    last->index, last->stage->saved->file, shared->index, shared->stage->saved->file);
            last = shared;
            passed++;
        } else if (!follows) {
            continue;
        }
        FOR_EACH(follower, shared->followers)
            map_set_at(arena, &comes_after, *follower, last);
    }
    return NULL;
}

const char *grouping_problem(Arena *arena, const Optimizer *optimizer, const Groups *groups, bool is_halved)
{
    const StageState *sparsest = optimizer->sparsest;
    if (optimizer->twins > (is_halved ? 1 : 0) && sparsest->groups.count < optimizer->groups.count)
        return arena_printf(arena,
                            "%s lacks some of the optimizer's groups, and as several have the same options, "
                            "no file records which; keep the source's stages",
                            sparsest->saved->file);
    return order_problem(arena, optimizer, groups);
}

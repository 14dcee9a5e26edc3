/* The parameter groups of Megatron-LM's optimizers. Its loader takes them by position, so a view must list
 * them as the job would. */
#include "reshard/layout/megatron/optimizer.h"

static const char *const master_keys[] = {"fp32_from_fp16_params", "fp32_from_fp16"};

const Object *megatron_chained(const ShardSet *set, Chained chained)
{
    const Object *saved = optimizer_in(set, 0);
    return object_is_sequence(saved) ? object_at(saved, chained) : chained == CHAINED_DENSE ? saved : NULL;
}

Object *megatron_inner(const Object *optimizer)
{
    Object *inner = object_get(optimizer, "optimizer");
    return inner ? inner : (Object *)optimizer;
}

Object *megatron_groups(const Object *optimizer)
{
    Object *groups = object_get(megatron_inner(optimizer), "param_groups");
    if (!object_is_sequence(groups))
        return NULL;
    FOR_EACH(group, groups->items)
        if (!object_is_mapping(*group))
            return NULL;
    return groups;
}

/* True of Megatron Core 0.6 to 0.15: is_decoupled_lr came with 0.6, and default_config with 0.16. */
bool megatron_groups_follow_model(const Object *optimizer)
{
    const Object *first = object_at(megatron_groups(optimizer), 0);
    return object_get(first, "is_decoupled_lr") && !object_get(first, "default_config");
}

bool megatron_group_is_of_vectors(const Object *group)
{
    const Object *decay = object_get(group, "wd_mult");
    return decay && !value_is_true(decay);
}

static void swap_pair(Object *pair)
{
    if (!object_is_sequence(pair) || pair->items.count != 2)
        return;
    Object *first = pair->items.items[0];
    pair->items.items[0] = pair->items.items[1];
    pair->items.items[1] = first;
}

/* torch numbers parameters in the order of their groups. */
static void renumber(Arena *arena, Object *inner, const Object *groups)
{
    const Object *old = object_get(inner, "state");
    if (!object_is_mapping(old))
        return;
    Object *state = object_add(arena, inner, "state", OBJECT_DICT);
    int64_t next = 0;
    FOR_EACH(group, groups->items) {
        const Object *keys = object_get(*group, "params");
        if (!object_is_sequence(keys))
            refuse("an optimizer's group does not list its parameters");
        Object *numbers = object_add(arena, *group, "params", OBJECT_LIST);
        FOR_EACH(key, keys->items) {
            Object *number = object_int(arena, next++);
            object_append(arena, numbers, number);
            if (object_find(old, *key))
                object_put(arena, state, number, object_find(old, *key));
        }
    }
    if (state->members.count != old->members.count)
        refuse("an optimizer has state that belongs to none of its groups");
}

void megatron_groups_arrange(Arena *arena, Object *optimizer, Arrangement arrangement)
{
    Object *groups = megatron_groups(optimizer);
    if (!groups)
        return;
    FOR_EACH(group, groups->items)
        object_replace(arena, *group, "is_expert_parallel", object_bool(arena, arrangement.is_for_experts));
    Object **pair = groups->items.items;
    if (groups->items.count != 2)
        return;
    bool vectors_first = megatron_group_is_of_vectors(pair[0]);
    if (vectors_first == megatron_group_is_of_vectors(pair[1]))
        return;
    if (vectors_first != arrangement.vectors_first) {
        swap_pair(groups);
        for (size_t i = 0; i < COUNT_OF(master_keys); i++)
            swap_pair(object_get(optimizer, master_keys[i]));
        renumber(arena, megatron_inner(optimizer), groups);
    }
    /* Only a distributed optimizer's groups do not come from their members. */
    if (arrangement.is_for_experts && arrangement.lacks_vectors && !object_get(pair[1], "params"))
        groups->items.count = 1;
}

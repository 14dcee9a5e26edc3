#include "reshard/model/copies.h"

#include "reshard/model/extras.h"

/* ---- In the model ---- */

static const Logical *matching_piece(Arena *arena, const Param *param, const Param *holder, int rank)
{
    const Logical *first = param->value.pieces[rank];
    if (!holder->value.pieces || !logical_alike(first, holder->value.pieces[rank]))
        refuse(
            "%s is %s %s in %s, unlike its replica %s in %s; these shards do not belong together, so restore "
            "the right file",
            param->name, first->dtype->name, shape_text(arena, &first->shape), param->files[rank],
            holder->name, holder->files[rank]);
    return holder->value.pieces[rank];
}

void copies_join_param(Checkpoint *checkpoint, Param *param, const Holders *holders)
{
    Arena *arena = checkpoint->folder->arena;
    if (holders->count == 1 || !param->value.pieces)
        return;
    const Rule *rule = param_rule(param, checkpoint->model.family, &checkpoint->facts);
    if (rule && rule->copies == COPIES_OWN)
        return;
    const Logical **joined = NEW_ARRAY(arena, const Logical *, (size_t)param->ranks);
    for (int rank = 0; rank < param->ranks; rank++) {
        const Logical **copies = NEW_ARRAY(arena, const Logical *, holders->count);
        for (size_t i = 0; i < holders->count; i++)
            copies[i] = matching_piece(arena, param, holders->items[i], rank);
        const Param *last = holders->items[holders->count - 1];
        const char *label = arena_printf(arena, "%s of %s, with its replicas up to %s of %s,", param->name,
                                         param->files[rank], last->name, last->files[rank]);
        joined[rank] =
            replicas_join(arena, copies, (int)holders->count, checkpoint->model.options->replicas, label);
    }
    param->value.pieces = joined;
}

/* ---- Outside it ---- */

static bool extras_agree(const ShardSet *first, const ShardSet *set)
{
    for (size_t i = 0; first->extras.count == set->extras.count && i < set->extras.count; i++) {
        const Extra *one = &first->extras.items[i];
        const Extra *other = &set->extras.items[i];
        if (one->follows ? one->follows != other->follows : !logical_alike(one->value, other->value))
            return false;
    }
    return first->extras.count == set->extras.count;
}

void copies_join_extras(const Checkpoint *checkpoint, ShardSet *const *sets, size_t count)
{
    Arena *arena = checkpoint->folder->arena;
    Replicas replicas = checkpoint->model.options->replicas;
    VECTOR(ShardSet *) alike = {0};
    for (size_t i = 0; i < count; i++)
        if (extras_agree(sets[0], sets[i]))
            PUSH(arena, alike, sets[i]);
        else if (replicas != REPLICAS_FIRST)
            copies_refuse_extras(sets[0], sets[i]);

    const char *label = arena_printf(arena, "a tensor outside the model of %s", checkpoint->folder->label);
    for (size_t index = 0; index < sets[0]->extras.count; index++) {
        if (sets[0]->extras.items[index].follows)
            continue;
        const Logical **copies = NEW_ARRAY(arena, const Logical *, alike.count);
        for (size_t i = 0; i < alike.count; i++)
            copies[i] = alike.items[i]->extras.items[index].value;
        const Logical *joined = replicas_join(arena, copies, (int)alike.count, replicas, label);
        FOR_EACH(set, alike)
            (*set)->extras.items[index].value = joined;
    }
}

void copies_refuse_extras(const ShardSet *first, const ShardSet *set)
{
    refuse("the tensors outside the model are not alike in %s and %s; if the shards do belong together, give "
           "replicas=first",
           first->names[0], set->names[0]);
}

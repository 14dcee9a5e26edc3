#include "reshard/model/masters.h"

#include "reshard/tensor/low_rank.h"

void model_take_masters(Arena *arena, Model *model, const Model *trained)
{
    if (trained->optimizer_problem)
        refuse("weights=master needs the optimizer's state, but %s", trained->optimizer_problem);
    if (trained->state_is_inferred)
        refuse("%s does not record where its master weights lie, and weights=master cannot check that; "
               "export it with format=torch_dist, which does, and give that as the source",
               model->label);
    bool has_masters = false;
    const Param *rounded = NULL;
    FOR_EACH(entry, model->params) {
        Param *param = *entry;
        const Param *with_state = map_get(&trained->by_name, param->name);
        const State *master = with_state ? param_state(with_state, NULL) : NULL;
        if (master) {
            param->value = master->value;
            if (!cut_equal(param->cut, param_owner(with_state)->cut))
                param->value.whole = cut_join(arena, param->cut, master->value.pieces, param->ranks,
                                              model->options->replicas, param->name);
            has_masters = true;
        } else if (!rounded && param->value.whole && param->value.whole->dtype->floating &&
                   param->value.whole->dtype->size < FLOAT32->size) {
            rounded = param;
        }
    }
    if (rounded && !has_masters)
        refuse("%s has no master weights, and holds %s as %s; give the folder of a training checkpoint, or "
               "widen it with dtype=fp32",
               model->label, rounded->name, rounded->value.whole->dtype->name);
}

bool model_has_masters(const Model *model)
{
    FOR_EACH(param, model->params)
        if (param_state(*param, NULL))
            return true;
    return false;
}

const Logical *masters_check(Arena *arena, const Param *param)
{
    const State *master = param_state(param, NULL);
    const Logical *weights = param->value.whole;
    if (!master)
        return weights;
    const Logical *copies[] = {weights, logical_as_type(arena, master->value.whole, weights->dtype)};
    return logical_combine(
        arena, COMBINE_CHECKED, copies, COUNT_OF(copies),
        arena_printf(
            arena,
            "%s differs from its master weights, so the optimizer's buffers are not in the order that "
            "ckptfs infers; give optimizer=drop",
            param->name));
}

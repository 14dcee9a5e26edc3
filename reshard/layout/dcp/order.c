#include "reshard/layout/dcp/order.h"

#include <stdlib.h>

#include "reshard/layout/megatron/optimizer.h"
#include "reshard/pass/rename.h"

/* The index of the first entry that applies, or -1. */
static int64_t find_place(const NameMap *order, Facts *facts, const char *name, Match *match)
{
    FOR_EACH(rule, *order)
        if (pattern_match(rule->name, name, match) && name_rule_applies(rule, facts, match))
            return rule - order->items;
    return -1;
}

/* What one entry matches goes by name, with a module's bias after its weight. */
static int compare_params(const void *left, const void *right)
{
    const OrderedParam *a = left;
    const OrderedParam *b = right;
    for (size_t i = 0; i < COUNT_OF(a->place); i++)
        if (a->place[i] != b->place[i])
            return a->place[i] < b->place[i] ? -1 : 1;
    const char *dot = strrchr(a->param->name, '.');
    bool in_one_module = dot && !strncmp(a->param->name, b->param->name, (size_t)(dot + 1 - a->param->name));
    return (in_one_module ? -1 : 1) * strverscmp(a->param->name, b->param->name);
}

OrderedParams params_in_order(Arena *arena, Checkpoint *checkpoint)
{
    const Model *model = &checkpoint->model;
    const Family *family = model->family;
    OrderedParams ordered = {0};
    Params trained = megatron_trained(arena, family, &model->sizes, &model->params, CHAINED_DENSE);
    FOR_EACH(param, trained) {
        const char *name = (*param)->name;
        OrderedParam entry = {*param,
                              name_number(&family->layers, "layer", name),
                              name_number(&family->experts, "expert", name),
                              {0}};
        Match match = {0};
        entry.place[0] = find_place(&family->torch_dist.order, &checkpoint->facts, name, &match);
        entry.place[1] = match_number(&match, "layer");
        if (entry.place[1] >= 0)
            entry.place[2] = find_place(&family->torch_dist.layer_order, &checkpoint->facts, name, &match);
        if (entry.place[0] < 0 || entry.place[2] < 0)
            refuse("%s: ckptfs does not know where a job has %s in its buckets", model->label, name);
        if (entry.layer < 0 && !pattern_match_any(&family->first_stage, name, NULL))
            entry.layer = AFTER_LAYERS;
        PUSH(arena, ordered, entry);
    }
    if (ordered.count)
        qsort(ordered.items, ordered.count, sizeof *ordered.items, compare_params);
    return ordered;
}

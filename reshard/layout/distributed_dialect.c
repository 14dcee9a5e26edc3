/* Placing a torch_dist checkpoint under the names of the layers that will load it. */
#include "reshard/family/pattern.h"
#include "reshard/layout/distributed.h"
#include "reshard/layout/megatron.h"

/* NULL for an entry that those layers do not have. */
static const char *name_in_view(Plan *plan, const char *name)
{
    Match match;
    FOR_EACH(renaming, plan->checkpoint->family->torch_dist.view)
        if (pattern_match(renaming->from.items[0], name, &match) &&
            (!renaming->condition || value_is_true(facts_evaluate(&plan->facts, renaming->condition))))
            return renaming->to ? pattern_fill(plan->arena, renaming->to, &match) : NULL;
    return name;
}

void distributed_place_megatron(Plan *plan)
{
    Arena *arena = plan->arena;
    const Params *params = &plan->checkpoint->model.params;
    Checkpoint *renamed = arena_copy(arena, plan->checkpoint, sizeof *renamed);
    Cut *cuts = NEW_ARRAY(arena, Cut, params->count);
    renamed->model = (Model){0};
    FOR_EACH(original, *params) {
        const char *name = name_in_view(plan, (*original)->name);
        if (!name)
            continue;
        if (map_get(&renamed->model.by_name, name))
            refuse("%s: %s would be a second %s in the view; mend \"torch_dist\" in rules=FILE",
                   renamed->folder->label, (*original)->name, name);
        Param *param = arena_copy(arena, *original, sizeof *param);
        param->key = param->name = name;
        param->index = renamed->model.params.count;
        cuts[param->index] = plan->cuts[(*original)->index];
        PUSH(arena, renamed->model.params, param);
        map_set(arena, &renamed->model.by_name, name, param);
    }
    plan->checkpoint = renamed;
    plan->cuts = cuts;
    megatron_place(plan, "");
}

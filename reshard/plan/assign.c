#include "reshard/plan/assign.h"

#include <sys/param.h>

#include "reshard/plan/numbering.h"

int plan_local_experts(const Plan *plan)
{
    const Model *model = plan->model;
    int experts = model_count_numbered(model, &model->family->experts, "expert");
    int ep = plan->sizes.ep;
    if (!experts && ep > 1)
        refuse("%s has no experts; leave out ep=", model->label);
    if (experts % ep == 0)
        return MAX(experts / ep, 1);
    Buffer valid = {0};
    for (int size = 1; size <= MIN(experts, MAX_RANKS); size++)
        if (experts % size == 0)
            buffer_printf(plan->arena, &valid, " %d", size);
    refuse("ep=%d does not divide the %d experts of %s; valid sizes:%s", ep, experts, model->label,
           valid.items);
}

static StageEntry assign_param(const Plan *plan, const Stages *stages, int local_experts, const Param *param)
{
    const Family *family = plan->model->family;
    int layer = name_number(&family->layers, "layer", param->name);
    int expert = name_number(&family->experts, "expert", param->name);
    StageEntry entry = {.param = param,
                        .expert_rank = expert < 0 ? EVERY_EXPERT_RANK : expert / local_experts};
    if (stages->pp > 1)
        param_check_staged(family, param);
    if (layer >= 0)
        entry.model_chunk = stages_find(stages, layer);
    else if (!pattern_match_any(&family->first_stage, param->name, NULL))
        entry.model_chunk = stages_model_chunks(stages) - 1;
    entry.key = param_renumber(plan->arena, family, param, -stages->bounds[entry.model_chunk],
                               -entry.expert_rank * local_experts)
                    .key;
    return entry;
}

/* The embedding under the head's name, if the last stage needs a copy of it; else NULL. */
static const Param *tied_head(Plan *plan, const Param *embedding)
{
    Arena *arena = plan->arena;
    const Family *family = plan->model->family;
    const char *name = tied_head_name(arena, family);
    if (plan->sizes.pp == 1 || !embedding || !family->tied_head || map_get(&plan->model->by_name, name) ||
        value_is_true(facts_get(&plan->facts, "has_own_head")))
        return NULL;

    Param *head = NEW(arena, Param);
    *head = *embedding;
    head->name = name;
    head->key = family->tied_head;
    memset(&head->nest, 0, sizeof head->nest);
    for (const char *slash; (slash = strchr(head->key, '/')); head->key = slash + 1)
        PUSH(arena, head->nest,
             (Member){object_string(arena, arena_copy(arena, head->key, (size_t)(slash - head->key))),
                      object_ordered_dict(arena)});
    return head;
}

StageEntries *plan_assign(Plan *plan, const Stages *stages)
{
    Arena *arena = plan->arena;
    const Params *params = &plan->model->params;
    int local_experts = plan_local_experts(plan);
    int last = stages_model_chunks(stages) - 1;
    StageEntries *model_chunks = NEW_ARRAY(arena, StageEntries, (size_t)last + 1);
    if (!last)
        RESERVE(arena, *model_chunks, params->count);
    const Param *embedding = model_tied_embedding(plan->model);
    const Param *head = tied_head(plan, embedding);
    if (last && embedding && value_is_true(facts_get(&plan->facts, "$last_stage_embeds")))
        PUSH(arena, model_chunks[last], (StageEntry){embedding, embedding->key, last, EVERY_EXPERT_RANK});
    FOR_EACH(param, *params) {
        if (head && param_follows_head(*param, head->name, embedding)) {
            PUSH(arena, model_chunks[last], (StageEntry){head, head->key, last, EVERY_EXPERT_RANK});
            head = NULL;
        }
        StageEntry entry = assign_param(plan, stages, local_experts, *param);
        PUSH(arena, model_chunks[entry.model_chunk], entry);
    }
    if (head)
        PUSH(arena, model_chunks[last], (StageEntry){head, head->key, last, EVERY_EXPERT_RANK});
    return model_chunks;
}

/* A view's pipeline, and the arguments by which a job would ask for it. */
#include "reshard/layout/megatron/megatron.h"
#include "reshard/plan/taken.h"

static bool is_even(const Stages *stages)
{
    for (int model_chunk = 1; model_chunk < stages_model_chunks(stages); model_chunk++)
        if (stages_length(stages, model_chunk) != stages_length(stages, 0))
            return false;
    return true;
}

/* Whether only the first and last stages stand out, which a job has options of their own for. */
static bool differs_at_ends(const Stages *stages)
{
    for (int model_chunk = 0; model_chunk < stages_model_chunks(stages); model_chunk++) {
        int stage = model_chunk % stages->pp;
        int origin = stage == 0 || stage == stages->pp - 1 ? stage : 1;
        if (!stages_length(stages, model_chunk) ||
            stages_length(stages, model_chunk) != stages_length(stages, origin))
            return false;
    }
    return true;
}

/* "Et|ttt|ttmL": the embedding, transformer layers, those of multi-token prediction, and the loss. */
static const char *layout_text(Arena *arena, const Stages *stages, int64_t mtp_layers)
{
    Buffer text = {0};
    for (int model_chunk = 0; model_chunk < stages_model_chunks(stages); model_chunk++) {
        buffer_append(arena, &text, model_chunk ? "|" : "E", 1);
        for (int i = 0; i < stages_length(stages, model_chunk); i++)
            buffer_append(arena, &text, "t", 1);
    }
    while (mtp_layers--)
        buffer_append(arena, &text, "m", 1);
    buffer_append(arena, &text, "L", 1);
    return text.items;
}

static void describe_split(Plan *plan, const Stages *stages, bool is_new)
{
    Facts *facts = &plan->facts;
    const char *label = plan->model->label;
    if (is_even(stages)) {
        facts_give_count(facts, "chunk_layers", stages_length(stages, 0));
    } else if (differs_at_ends(stages)) {
        int first = stages_length(stages, 0) * stages->vpp;
        int last = stages_length(stages, stages->pp - 1) * stages->vpp;
        facts_give_count(facts, "first_stage_layers", first);
        facts_give_count(facts, "last_stage_layers", last);
        if (is_new)
            plan_notice(plan,
                        "%s: a job loads these stages with --decoder-first-pipeline-num-layers %d "
                        "--decoder-last-pipeline-num-layers %d",
                        label, first, last);
    } else {
        const char *layout = layout_text(plan->arena, stages, facts_count(facts, "mtp_layers"));
        facts_give(facts, "stage_layout", object_string(plan->arena, layout));
        if (is_new)
            plan_notice(plan, "%s: a job loads these stages with --pipeline-model-parallel-layout '%s'",
                        label, layout);
    }
}

static void rewrite_split(Plan *plan)
{
    FOR_EACH(assignment, plan->model->family->stage_rewrites) {
        Object *value = facts_evaluate(&plan->facts, assignment->value);
        PUSH(plan->arena, plan->rewrites,
             (Field){assignment->path, value ? value : object_none(plan->arena)});
    }
}

static void check_split(Plan *plan, const Stages *stages)
{
    const char *label = plan->model->label;
    bool may_be_uneven = value_is_true(facts_get(&plan->facts, "uneven_stages"));
    if (stages->vpp > 1 && stages->pp == 1)
        refuse("%s: vpp=%d needs a pipeline; give pp=2 or more", label, stages->vpp);
    if (is_even(stages) || (may_be_uneven && plan->view.stage_bounds))
        return;
    if (plan->view.stage_bounds)
        refuse(
            "%s: a job of the family %s cannot load the unequal stages %s; give a pp= or stages= that makes "
            "them equal",
            label, plan->model->family->name, stages_text(plan->arena, stages));

    int layers = stages_layers(stages);
    Buffer valid = {0};
    for (int pp = 1; pp <= layers && pp * stages->vpp <= MAX_STAGES; pp++)
        if (pp == 1 || layers % (pp * stages->vpp) == 0)
            buffer_printf(plan->arena, &valid, " %d", pp);
    refuse("pp=%d%s does not divide the %d layers of %s%s; valid sizes:%s", stages->pp,
           stages->vpp > 1 ? arena_printf(plan->arena, " with vpp=%d", stages->vpp) : "", layers, label,
           may_be_uneven ? ", and no stages= says how to split them" : "", valid.items);
}

Stages megatron_stages(Plan *plan)
{
    const Model *model = plan->model;
    const Megatron *state = megatron_state(model);
    Stages one = stages_even(plan->arena, model_count_numbered(model, &model->family->layers, "layer"), 1, 1);
    const Stages *source = state ? &state->stages : &one;
    const OptionKey sizes[] = {KEY_PP, KEY_VPP, KEY_EP, KEY_STAGES};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        option_take(plan, sizes[i]);
    Stages stages =
        stages_of_view(plan->arena, &plan->view, source, plan->sizes.pp, plan->sizes.vpp, plan->model->label);
    bool is_new = !stages_equal(&stages, source);
    if (is_new)
        check_split(plan, &stages);
    describe_split(plan, &stages, is_new);
    /* Templates made elsewhere may describe any split. */
    if (is_new || !state)
        rewrite_split(plan);
    return stages;
}

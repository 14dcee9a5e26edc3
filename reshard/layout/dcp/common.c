/* A job matches an optimizer's groups by their settings, and finds each parameter's state under the
 * parameter's own key. So the description lists no parameters, and depends only on whether the experts have
 * an optimizer of their own.
 */
#include "reshard/layout/dcp/common.h"

#include "reshard/layout/megatron/optimizer.h"
#include "reshard/optimizer/verdict.h"
#include "reshard/plan/rewrite.h"

/* ---- The optimizer ---- */

/* Older jobs leave out the groups that a stage has no members of, so this takes the one with the most. NULL
 * if there is none. */
static const Object *saved_chained(const Model *model, Chained chained)
{
    const Object *fullest = NULL;
    FOR_EACH(set, model->templates.sets) {
        const Object *own = megatron_chained(*set, chained);
        if (megatron_groups(own) &&
            (!fullest || megatron_groups(own)->items.count > megatron_groups(fullest)->items.count))
            fullest = own;
    }
    return fullest;
}

static Object *shallow_copy(Arena *arena, const Object *mapping, const char *left_out)
{
    Object *copy = object_container(arena, OBJECT_DICT);
    FOR_EACH(member, mapping->members)
        if (!object_matches(member->key, left_out))
            object_put(arena, copy, member->key, member->value);
    return copy;
}

/* torch's optimizers count steps for each parameter, and Megatron saves one count for all. */
static Object *common_state(Arena *arena, const Object *saved)
{
    Object *state = object_container(arena, OBJECT_DICT);
    Object *step = object_get(saved, "common_step");
    FOR_EACH(member, saved->members)
        step = step ? step : object_get(member->value, "step");
    if (step)
        object_set(arena, state, "common_step", step);
    return state;
}

static Object *describe_chained(Arena *arena, const Object *saved)
{
    const Object *saved_inner = megatron_inner(saved);
    Object *inner = object_container(arena, OBJECT_DICT);
    const Object *state = object_get(saved_inner, "state");
    if (object_is_mapping(state))
        object_set(arena, inner, "state", common_state(arena, state));
    Object *groups = object_add(arena, inner, "param_groups", OBJECT_LIST);
    FOR_EACH(group, megatron_groups(saved)->items)
        object_append(arena, groups, shallow_copy(arena, *group, "(params|param_names)"));
    if (saved_inner == saved)
        return inner;
    Object *wrapper = shallow_copy(arena, saved, "fp32_from_fp16(|_params)");
    object_set(arena, wrapper, "optimizer", inner);
    if (!state)
        object_set(arena, wrapper, "param_state_sharding_type", object_string(arena, "fully_reshardable"));
    return wrapper;
}

static Object *describe_experts(const Plan *plan, const Object *dense)
{
    const Model *model = plan->model;
    Arrangement arrangement = {.is_for_experts = true, .lacks_vectors = true};
    FOR_EACH(param, model->params)
        if ((*param)->state.count && name_is_of_expert(model->family, (*param)->name))
            arrangement.lacks_vectors &= (*param)->value.whole->shape.axes > 1;
    if (megatron_groups(dense)->items.count > 2)
        optimizer_refuse("%s: the optimizer has more than Megatron-LM's two groups, and no file records "
                         "which of them the experts would have; leave out ep=",
                         model->label);
    Object *experts = describe_chained(plan->arena, dense);
    megatron_groups_arrange(plan->arena, experts, arrangement);
    return experts;
}

static Object *describe_optimizer(Plan *plan, const Object *dense)
{
    Arena *arena = plan->arena;
    const Model *model = plan->model;
    const Object *experts = saved_chained(model, CHAINED_EXPERTS);
    if (experts && !value_is_true(object_get(object_at(megatron_groups(experts), 0), "is_expert_parallel")))
        optimizer_refuse("%s has a chain of optimizers other than one for the experts and one for the rest, "
                         "such as Muon with Adam",
                         model->label);
    bool is_chain = plan->view.ep ? plan->view.ep > 1 : experts != NULL;
    if (!plan->view.ep && model_count_numbered(model, &model->family->experts, "expert"))
        plan_notice(plan,
                    "%s: its optimizer is for a job %s expert parallelism or a separate "
                    "--expert-tensor-parallel-size; for a job %s either, give ep=%s",
                    model->label, is_chain ? "with" : "without", is_chain ? "without" : "with",
                    is_chain ? "1" : "N");
    if (!is_chain)
        return describe_chained(arena, dense);
    Object *chain = object_container(arena, OBJECT_DICT);
    object_put(arena, chain, object_int(arena, CHAINED_DENSE), describe_chained(arena, dense));
    object_put(arena, chain, object_int(arena, CHAINED_EXPERTS),
               experts ? describe_chained(arena, experts) : describe_experts(plan, dense));
    return chain;
}

CommonPlan common_plan(Plan *plan)
{
    const Model *model = plan->model;
    if (plan->view.drop_optimizer)
        return (CommonPlan){0};
    megatron_optimizer_check(plan);
    const Object *dense = saved_chained(model, CHAINED_DENSE);
    if (!dense && !object_is_none(optimizer_in(model->templates.sets.items[0], 0)))
        optimizer_refuse("%s has an optimizer that lists no param_groups", model->label);
    if (!dense)
        return (CommonPlan){0};
    if (plan->view.dtype)
        refuse("%s: a job of another type cannot load its optimizer; with dtype=, give optimizer=drop",
               model->label);
    plan->moves_state = true;
    return (CommonPlan){describe_optimizer(plan, dense),
                        .is_distributed = !object_get(megatron_inner(dense), "state")};
}

/* ---- The files ---- */

static Object *describe_content(Arena *arena, const CommonPlan *common)
{
    Object *content = object_container(arena, OBJECT_DICT);
    if (common->is_distributed)
        object_set(arena, content, "distrib_optim_sharding_type", object_string(arena, "fully_reshardable"));
    object_set(arena, content, "singleton_local_shards", object_bool(arena, false));
    object_set(arena, content, "chained_optim_avoid_prefix", object_bool(arena, true));
    if (common->numbers_layers)
        object_set(arena, content, "non_homogeneous_layers", object_bool(arena, true));
    return content;
}

static const Recipe *build_common(Arena *arena, const VirtualFile *file)
{
    const CommonPlan *common = file->subject;
    Builder *builder = builder_begin(arena, file->plan, file->plan->model->templates.sets.items[0], 0);
    Object *root = builder->graph.root =
        shallow_copy(arena, builder->graph.root, "(model|optimizer|rng_state|rerun_state_machine)");
    for (int virtual_stage = 0; virtual_stage < file->plan->model->sizes.vpp; virtual_stage++)
        object_remove(arena, root, megatron_weights_key(arena, virtual_stage, file->plan->model->sizes.vpp));
    if (common->optimizer)
        object_set(arena, root, "optimizer", common->optimizer);
    object_set(arena, root, "content_metadata", describe_content(arena, common));
    Object *args = object_get(root, "args");
    if (object_is_container(args)) {
        object_set(arena, args, "ckpt_format", object_string(arena, "torch_dist"));
        object_set(arena, args, "use_dist_ckpt", object_bool(arena, true));
        object_set(arena, args, "no_save_rng", object_bool(arena, true));
        object_set(arena, args, "no_save_optim", object_bool(arena, !common->optimizer));
    }
    return builder_finish(builder);
}

void common_add_files(Plan *plan, CommonPlan common)
{
    Arena *arena = plan->arena;
    plan_add(plan, (VirtualFile){.path = "common.pt",
                                 .build = build_common,
                                 .subject = arena_copy(arena, &common, sizeof common)});
    Object *backends = object_container(arena, OBJECT_DICT);
    object_set(arena, backends, "sharded_backend", object_string(arena, "torch_dist"));
    object_set(arena, backends, "sharded_backend_version", object_int(arena, 1));
    object_set(arena, backends, "common_backend", object_string(arena, "torch"));
    object_set(arena, backends, "common_backend_version", object_int(arena, 1));
    plan_add_json(plan, "metadata.json", backends, NULL);
}

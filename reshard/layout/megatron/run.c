/* Resuming in Megatron-LM under as=: Adam's options and count of steps, the schedule, and the place in the
 * data.
 *
 * The source may have any layout, but its job must be Megatron-LM or a fork: no other records the schedule,
 * by whose bounds a job finds its parameter groups. The view is for the distributed optimizer whatever the
 * source's was, since only that has one form for torch's Adam and for the fused ones.
 */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "reshard/format/words.h"
#include "reshard/layout/megatron/optimizer.h"
#include "reshard/optimizer/state.h"
#include "reshard/store/neighbour.h"

enum { NO_COUNT = -1 };

static const char TRAIN_STATE[] = "train_state.pt";
static const char RUN_CONFIG[] = "./run_config.yaml";

/* The keys of a group that the schedule sets anew, that choose a kernel, or that are read one by one. */
static const char FREE_KEYS[] = " params param_names name lr initial_lr weight_decay default_config foreach "
                                "fused capturable differentiable step wd_mult is_expert_parallel ";

struct Run {
    const Model *source;
    Arena *arena, *scratch;
    Object *schedule;
    Object *options; /* those that all groups have */
    int64_t step;    /* Adam's, which leaves out the iterations that overflowed */
    int64_t iteration;
    Object *counts; /* for `args` */
};

PRINTF_LIKE(2, 3) _Noreturn static void refuse_run(const Run *run, const char *format, ...)
{
    char cause[sizeof(Error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    refuse("%s cannot resume as=megatron: %s; leave out optimizer=keep to convert the weights alone",
           run->source->label, cause);
}

/* Recent jobs keep their counts and settings beside the shards. */
static void open_run(Checkpoint *checkpoint)
{
    neighbour_open(checkpoint->folder, RUN_CONFIG, NEIGHBOUR_YAML);
    Neighbour *file = neighbour_open(checkpoint->folder, TRAIN_STATE, NEIGHBOUR_PRESENCE);
    if (file->exists && !file->content)
        file->content =
            folder_open_shards(checkpoint->folder, (const char *[]){TRAIN_STATE}, 1)->shards[0].graph.root;
}

/* ---- The schedule and the data ---- */

static void read_schedule(Run *run)
{
    const Object *root = run->source->evidence.root;
    Object *schedule = object_get(root, "opt_param_scheduler");
    run->schedule = schedule = schedule ? schedule : object_get(root, "lr_scheduler");
    static const char *const keys[] = {"max_lr", "min_lr", "num_steps", "start_wd", "end_wd"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (object_is_none(object_get(schedule, keys[i])))
            refuse_run(run, "it does not record Megatron-LM's schedule (%s of opt_param_scheduler)", keys[i]);
    if (!object_is_none(object_get(schedule, "lr_warmup_tokens")) ||
        !object_is_none(object_get(schedule, "lr_decay_tokens")))
        refuse_run(run, "its schedule counts tokens, and that of Megatron-LM counts samples");
}

/* A job with a train_state.pt no longer updates the counts in its `args`. */
static int64_t read_count(const Run *run, const char *key, const char *older_path)
{
    const Neighbour *file = map_get(run->source->evidence.neighbours, TRAIN_STATE);
    const Object *saved = file && file->content ? object_get(file->content, key)
                                                : object_path(run->source->evidence.root, older_path);
    int64_t count;
    return saved_count(run->scratch, saved, &count) && count >= 0 ? count : NO_COUNT;
}

static void read_progress(Run *run)
{
    Arena *arena = run->arena;
    static const char *const keys[] = {"consumed_train_samples", "consumed_valid_samples",
                                       "skipped_train_samples"};
    run->counts = object_container(arena, OBJECT_DICT);
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        int64_t count = read_count(run, keys[i], arena_printf(run->scratch, "args.%s", keys[i]));
        if (count > 0)
            object_set(arena, run->counts, keys[i], object_int(arena, count));
    }
    run->iteration = read_count(run, "step", "iteration");
    if (run->iteration <= 0 || !object_get(run->counts, keys[0]))
        refuse_run(run, "neither its shards nor a %s beside them record its iteration and %s", TRAIN_STATE,
                   keys[0]);
}

/* ---- The groups ---- */

static void note_step(Run *run, const Object *holder, const char *key)
{
    int64_t step;
    if (!saved_count(run->scratch, object_get(holder, key), &step))
        return;
    if (run->step != NO_COUNT && step != run->step)
        refuse_run(run, "some parameters are at step %" PRId64 " and others at step %" PRId64, run->step,
                   step);
    run->step = step;
    arena_clear(run->scratch);
}

static Object *options_like(const Run *run, const Object *group)
{
    Arena *arena = run->arena;
    Object *options = object_container(arena, OBJECT_DICT);
    static const char *const own[] = {"betas", "eps"};
    for (size_t i = 0; i < COUNT_OF(own); i++) {
        if (!object_get(group, own[i]))
            refuse_run(run, "its parameter groups do not record Adam's %s", own[i]);
        object_set(arena, options, own[i], object_get(group, own[i]));
    }
    object_set(arena, options, "max_lr", object_get(run->schedule, "max_lr"));
    object_set(arena, options, "min_lr", object_get(run->schedule, "min_lr"));
    object_set(arena, options, "lr_mult", object_float(arena, 1));
    object_set(arena, options, "bias_correction", object_bool(arena, true));
    object_set(arena, options, "decoupled_weight_decay", object_bool(arena, true));
    return options;
}

/* A job ignores a saved group that it has no match for, so any other than its two would be lost unnoticed. */
static void read_group(Run *run, const Object *group)
{
    run->options = run->options ? run->options : options_like(run, group);
    int64_t decay;
    if (!object_integer(object_get(group, "wd_mult"), &decay) || (decay != 0 && decay != 1))
        refuse_run(run, "it has a parameter group whose wd_mult is not 0 or 1");
    FOR_EACH(member, group->members) {
        const char *key = value_text(run->arena, member->key);
        const Object *usual = object_get(run->options, key);
        if (usual ? !object_equal(usual, member->value)
                  : !is_among(key, FREE_KEYS) && value_is_true(member->value))
            refuse_run(run, "it has a parameter group with %s=%.40s, unlike the two of Megatron-LM's Adam",
                       key, value_text(run->arena, member->value));
    }
    note_step(run, group, "step");
}

/* For groups that list their members. The view's job will group them by shape, which must agree. */
static void read_listed_groups(Run *run, const Optimizer *optimizer)
{
    bool decays = value_is_true(object_get(run->schedule, "start_wd")) ||
                  value_is_true(object_get(run->schedule, "end_wd"));
    FOR_EACH(shared, optimizer->groups)
        if (shared_example(*shared)->members.count)
            read_group(run, shared_example(*shared)->options);
    FOR_EACH(param, run->source->params) {
        const Trained *trained = map_get_at(&optimizer->trained, *param);
        if (!trained)
            continue;
        note_step(run, trained->entry, "step");
        bool is_spared = megatron_group_is_of_vectors(shared_example(trained->group)->options);
        if (decays && is_spared != ((*param)->value.whole->shape.axes == 1))
            refuse_run(run, "%s has %s weight decay, but Megatron-LM decays all matrices and no vectors",
                       (*param)->name, is_spared ? "no" : "a");
    }
}

/* The groups of torch_dist and of a distributed optimizer list no members. */
static void read_unlisted_groups(Run *run, const ShardSet *set)
{
    for (Chained chained = CHAINED_DENSE; chained <= CHAINED_EXPERTS; chained++) {
        const Object *saved = megatron_chained(set, chained);
        const Object *groups = megatron_groups(saved);
        for (int64_t i = 0; object_at(groups, i); i++)
            read_group(run, object_at(groups, i));
        note_step(run, object_get(megatron_inner(saved), "state"), "common_step");
    }
}

/* A fused Adam does not say in its groups whether it is AdamW. */
static void check_adamw(const Run *run)
{
    const Evidence *evidence = &run->source->evidence;
    const char *kind = object_text(object_path(evidence->root, "args.optimizer"));
    if (kind && strcmp(kind, "adam") != 0)
        refuse_run(run, "its optimizer is %s, and only Adam is converted", kind);
    const Neighbour *config = map_get(evidence->neighbours, RUN_CONFIG);
    const Object *settings[] = {object_get(evidence->root, "args"),
                                config ? object_get(config->content, "optimizer") : NULL};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const Object *is_decoupled = object_get(settings[i], "decoupled_weight_decay");
        if (!object_is_none(is_decoupled) && !value_is_true(is_decoupled))
            refuse_run(run, "it has decoupled_weight_decay=False, and only AdamW is converted");
    }
}

/* Only torch_dist stores optimizer state by name. */
static void choose_format(Plan *plan)
{
    if (plan->view.format == VIEW_TORCH)
        refuse("%s: per-rank files list optimizer state in an order that a converted model does not record; "
               "give format=torch_dist, or leave out optimizer=keep",
               plan->source->label);
    plan->view.format = VIEW_TORCH_DIST;
}

static const Run *read_run(Plan *plan, const Checkpoint *checkpoint)
{
    choose_format(plan);
    Arena *arena = plan->arena;
    const Model *source = plan->source;
    Run *run = NEW(arena, Run);
    *run = (Run){source, arena, arena_child(arena), .step = NO_COUNT};
    if (!checkpoint->optimizer)
        refuse_run(run, "it has no optimizer state");
    read_schedule(run);
    read_progress(run);
    check_adamw(run);

    const Optimizer *optimizer = checkpoint->optimizer_state;
    optimizer_check(source->optimizer_problem);
    if (optimizer) {
        optimizer_check(optimizer->conflict);
        verdict_apply(plan, &optimizer->verdict);
        read_listed_groups(run, optimizer);
    } else {
        FOR_EACH(set, source->templates.sets)
            read_unlisted_groups(run, *set);
    }
    if (!run->options || run->step <= 0)
        refuse_run(run, "its optimizer records no count of steps");
    return run;
}

/* ---- The view ---- */

static void check_state(const Run *run, const Model *model)
{
    Arena *arena = run->scratch;
    const Object *moments[] = {object_string(arena, "exp_avg"), object_string(arena, "exp_avg_sq")};
    Params trained = megatron_trained(arena, model->family, &model->sizes, &model->params, CHAINED_DENSE);
    FOR_EACH(param, trained) {
        for (size_t i = 0; i < COUNT_OF(moments); i++)
            if (!param_state(*param, moments[i]))
                refuse_run(run, "the converted tensor %s has no %s, so it is frozen or not trained by Adam",
                           (*param)->name, object_text(moments[i]));
        FOR_EACH(state, (*param)->state) {
            const DType *dtype = state->value.whole->dtype;
            if (state->key && !object_equal(state->key, moments[0]) && !object_equal(state->key, moments[1]))
                refuse_run(run, "its optimizer keeps %s, which Megatron-LM's Adam does not",
                           value_text(arena, state->key));
            if (!dtype_is_computable(dtype))
                refuse_run(run, "its optimizer's state is of the type %s", dtype->name);
        }
    }
    arena_clear(arena);
}

static Object *make_chained(const Run *run, Chained chained, const Object *scaler)
{
    Arena *arena = run->arena;
    Object *wrapper = object_container(arena, OBJECT_DICT);
    Object *inner = object_add(arena, wrapper, "optimizer", OBJECT_DICT);
    Object *groups = object_add(arena, inner, "param_groups", OBJECT_LIST);
    for (int decays = 1; decays >= 0; decays--) {
        Object *group = object_clone(arena, run->options, NULL);
        object_set(arena, group, "wd_mult", object_float(arena, decays));
        object_set(arena, group, "is_expert_parallel", object_bool(arena, chained == CHAINED_EXPERTS));
        object_set(arena, group, "is_decoupled_lr", object_bool(arena, false));
        object_set(arena, group, "default_config", object_bool(arena, true));
        object_set(arena, group, "step", object_int(arena, run->step));
        /* Loading the schedule sets these. */
        object_set(arena, group, "lr", object_float(arena, 0));
        object_set(arena, group, "weight_decay", object_float(arena, 0));
        object_append(arena, groups, group);
    }
    if (scaler)
        object_set(arena, wrapper, "grad_scaler", object_clone(arena, scaler, NULL));
    return wrapper;
}

/* As a rank's own file would have it, which is what the writer starts from. */
static Object *make_optimizer(Plan *plan, const Run *run)
{
    const ShardSet *first = run->source->templates.sets.items[0];
    const Object *scaler = object_get(megatron_chained(first, CHAINED_DENSE), "grad_scaler");
    if (!scaler && model_main_type(plan->model) == FLOAT16)
        plan_notice(plan,
                    "%s: this view has no loss scale, so the job skips iterations until it has found one; "
                    "give it the last one as --initial-loss-scale",
                    run->source->label);
    Object *chain = object_container(run->arena, OBJECT_LIST);
    object_append(run->arena, chain, make_chained(run, CHAINED_DENSE, scaler));
    if (megatron_chained(first, CHAINED_EXPERTS))
        object_append(run->arena, chain, make_chained(run, CHAINED_EXPERTS, scaler));
    return chain;
}

static const Model *resume_run(Plan *plan, const Run *run)
{
    Arena *arena = plan->arena;
    check_state(run, plan->model);
    Object *root = object_clone(arena, plan->model->templates.sets.items[0]->shards[0].graph.root, NULL);
    object_set(arena, root, "iteration", object_int(arena, run->iteration));
    object_set(arena, root, "optimizer", make_optimizer(plan, run));
    object_set(arena, root, "opt_param_scheduler", run->schedule);
    FOR_EACH(count, run->counts->members)
        object_set(arena, object_get(root, "args"), object_text(count->key), count->value);

    Model *model = arena_copy(arena, plan->model, sizeof *model);
    model->templates = (Templates){0};
    PUSH(arena, model->templates.sets, shard_set_of(arena, root, model->label));
    model->templates.sets.items[0]->params = model->params;
    plan->tag = arena_printf(arena, "iter_%07" PRId64, run->iteration);
    plan->tracked = arena_printf(arena, "%" PRId64, run->iteration);
    return model;
}

const Resumer megatron_resumer = {open_run, read_run, resume_run};

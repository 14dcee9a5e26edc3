#include "reshard/tree/planning.h"

#include "reshard/layout/layout.h"
#include "reshard/model/description.h"
#include "reshard/optimizer/resumer.h"
#include "reshard/pass/pass.h"
#include "reshard/plan/flags.h"
#include "reshard/plan/quantize.h"
#include "reshard/plan/shapes.h"
#include "reshard/plan/taken.h"
#include "reshard/plan/target_files.h"

/* With no head count, more ranks than this divide most tensors and are of no use to list. */
enum { MAX_LISTED_SIZE = 128 };

typedef struct {
    const Checkpoint *checkpoint;
    Plan *plan;
} Planning;

/* ---- The passes of as= ---- */

typedef struct {
    Plan *plan;
    const Catalog *catalog;
    const Model *from;
} Converting;

static void convert(void *argument)
{
    const Converting *converting = argument;
    Plan *plan = converting->plan;
    Arena *scratch = arena_child(plan->arena);
    plan_check_shapes(plan, converting->from);
    const Model *canonical =
        pass_canonical(plan->arena, scratch, converting->from, &plan->view, &plan->doubts);
    plan->model = pass_target(plan->arena, canonical, converting->catalog, &plan->view);
    arena_clear(scratch);
    /* These describe the source's model, which the passes check against them. */
    const OptionKey taken[] = {KEY_IGNORE, KEY_HEADS, KEY_KV_HEADS, KEY_VOCAB};
    for (size_t i = 0; i < COUNT_OF(taken); i++)
        option_take(plan, taken[i]);
}

/* Whether a Hugging Face model converts to one with nothing lost. If it does not, its own config.json can
 * still describe it. */
static bool converts_whole(Converting *converting)
{
    Plan *plan = converting->plan;
    Error error;
    if (attempt_nested(convert, converting, &error) && !plan->doubts.count)
        return true;
    plan->doubts = (Doubts){0};
    plan->taken = 0;
    return false;
}

static void run_target_passes(Plan *plan, const Catalog *catalog, const Family *target)
{
    const Model *source = plan->source;
    Converting converting = {plan, catalog, source};
    bool keeps_names = target->target.keeps_names;
    bool is_hf = family_is_hugging_face(source->family) && source->description;
    bool unwraps = model_has_own_names(source) || (is_hf && model_is_wrapped(plan->arena, source));
    /* These options ask for the name map. */
    bool is_asked = source->options->rules || source->options->family || source->options->ignored.count;
    if (!unwraps && is_hf && keeps_names && !is_asked) {
        /* config= asks for that very file, unless the tensors must be joined and unpadded first. */
        Facts facts = model_facts(plan->arena, source);
        if (value_is_true(facts_get(&facts, "$as_hf_converts")) &&
            !(source->options->config && source->sizes.mp == 1) && converts_whole(&converting))
            return;
        unwraps = true;
    }
    if (unwraps && source->sizes.mp > 1)
        plan_check_shapes(plan, source);
    if (unwraps)
        plan->model = converting.from =
            pass_unwrap(plan->arena, source, catalog, &plan->view, !keeps_names, &plan->notices);
    if (!unwraps || !keeps_names)
        convert(&converting);
}

/* NULL if the view drops the optimizer. */
static const Resumer *choose_resumer(const Plan *plan, const Family *target)
{
    if (plan->view.drop_optimizer)
        return NULL;
    const Writer *writer = writer_named(target->layout);
    if (!writer || !writer->resumer)
        refuse("%s: as=%s writes no optimizer state; leave out optimizer=keep, or give as=megatron",
               plan->source->label, plan->view.as);
    return writer->resumer;
}

/* Returns the writer of the model that the passes make. */
static const Writer *run_passes(Plan *plan, const Checkpoint *checkpoint)
{
    const Catalog *catalog = checkpoint->folder->site->catalog;
    const Reader *reader = checkpoint->reader;
    const View *view = &plan->view;
    if (*view->as) {
        const Family *target = catalog_target(plan->arena, catalog, view->as);
        const Resumer *resumer = choose_resumer(plan, target);
        const Run *run = resumer ? resumer->read(plan, checkpoint) : NULL;
        run_target_passes(plan, catalog, target);
        if (resumer)
            plan->model = resumer->resume(plan, run);
        option_take(plan, KEY_CONFIG);
        return writer_for(plan, target->layout);
    }
    const Writer *writer = writer_for(
        plan, reader->default_writer ? reader->default_writer(plan->source, view) : reader->layout);
    bool joins = writer->joins && plan->source->sizes.mp > 1;
    if (joins || (view->mp && view->mp != plan->source->sizes.mp))
        plan_check_shapes(plan, plan->source);
    plan->model = writer->joins ? plan->source : pass_dialect(plan->arena, plan->source, view);
    return writer;
}

/* ---- All stages ---- */

static void mention_masters(Plan *plan, const Checkpoint *checkpoint)
{
    const DType *dtype = plan->view.dtype == FLOAT32 && !plan->view.master_weights && checkpoint->optimizer
                             ? model_main_type(plan->source)
                             : NULL;
    if (dtype && dtype != FLOAT32)
        plan_notice(plan,
                    "%s: dtype=fp32 only widens the rounded weights; weights=master gives the optimizer's "
                    "own, if it kept them",
                    plan->source->label);
}

static void fill_plan(void *argument)
{
    const Planning *planning = argument;
    Plan *plan = planning->plan;
    if (!plan->view.merged_lora)
        checkpoint_refuse_adapter(planning->checkpoint, plan->source->label);
    const Writer *writer = run_passes(plan, planning->checkpoint);
    plan_check_codec(plan, writer);
    if (view_has_codec_for(&plan->view, CODEC_FOR_HF))
        plan->model = pass_unstack_experts(plan->arena, plan->model);
    plan_prepare(plan);
    writer->add_files(plan);
    /* Trainer leaves its final model, which is right at any size, beside the checkpoints that dp= is for. */
    if (planning->checkpoint->reader->loads_at == LOADS_AT_ANY_SIZE &&
        folder_is_trainers_run(planning->checkpoint->folder))
        option_take(plan, KEY_DP);
    options_check_sizes(plan);
    mention_masters(plan, planning->checkpoint);
    if (*plan->view.as)
        plan_add_target_files(plan);
}

static Planning begin(Arena *arena, const Checkpoint *checkpoint, const View *view, const char *location)
{
    Plan *plan = NEW(arena, Plan);
    *plan = (Plan){.arena = arena,
                   .options = checkpoint->folder->site->options,
                   .source = &checkpoint->model,
                   .view = *view,
                   .location = location};
    return (Planning){checkpoint, plan};
}

static bool is_valid_size(Arena *scratch, const Checkpoint *checkpoint, const View *view, int mp)
{
    Planning planning = begin(scratch, checkpoint, view, "/");
    planning.plan->view.mp = mp;
    Error error;
    bool valid = attempt_nested(fill_plan, &planning, &error);
    arena_clear(scratch);
    return valid;
}

size_t plan_valid_sizes(Arena *arena, const Checkpoint *checkpoint, const View *view, int sizes[MAX_RANKS])
{
    int64_t common = 0;
    FOR_EACH(param, checkpoint->model.params)
        if ((*param)->value.whole && (*param)->cut->axis != NOT_CUT && !(*param)->cut->is_vocab &&
            !(*param)->cut->widths)
            common = greatest_common_divisor((*param)->value.whole->shape.size[(*param)->cut->axis], common);

    Arena *scratch = arena_child(arena);
    size_t count = 0;
    for (int mp = 1; mp <= MAX_LISTED_SIZE || mp <= checkpoint->model.sizes.mp; mp++)
        if (common % mp == 0 && is_valid_size(scratch, checkpoint, view, mp))
            sizes[count++] = mp;
    return count;
}

const Plan *plan_make(Arena *arena, const Checkpoint *checkpoint, const View *view, const char *location)
{
    Planning planning = begin(arena, checkpoint, view, location);
    Error error;
    if (attempt(fill_plan, &planning, &error)) {
        options_doubt(planning.plan);
        plan_tell_flags(planning.plan);
        return planning.plan;
    }
    if (error.code != WRONG_SIZE)
        refuse_with(&error);

    int *sizes = NEW_ARRAY(arena, int, MAX_RANKS);
    Buffer list = {0};
    for (size_t i = 0, count = plan_valid_sizes(arena, checkpoint, view, sizes); i < count; i++)
        buffer_printf(arena, &list, " %d", sizes[i]);
    refuse("%s%s%s", error.message, list.count ? "; valid sizes:" : "", list.count ? list.items : "");
}

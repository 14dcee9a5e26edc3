#include "reshard/view/plan.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "reshard/convert/convert.h"
#include "reshard/view/quantize.h"
#include "reshard/view/rewrite.h"

/* Marks a refusal by plan_refuse_size(), until plan_make() has added the valid sizes. */
enum { WRONG_SIZE = EDOM };

/* With no head count, more ranks than this divide most tensors and are of no use to list. */
enum { MAX_LISTED_SIZE = 128 };

void plan_add(Plan *plan, VirtualFile file)
{
    file.plan = plan;
    PUSH(plan->arena, plan->files, file);
}

void plan_notice(Plan *plan, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!strings_contain(&plan->notices, text))
        PUSH(plan->arena, plan->notices, arena_strdup(plan->arena, text));
}

void plan_refuse_size(const char *format, ...)
{
    Error error = {.code = WRONG_SIZE};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    refuse_with(&error);
}

void plan_allow_only(const Plan *plan, const char *changeable)
{
    const Grid *source = &plan->checkpoint->sizes;
    const struct {
        const char *word;
        bool changed;
    } sizes[] = {
        {" pp ", plan->sizes.pp != source->pp},    {" vpp ", plan->sizes.vpp != source->vpp},
        {" ep ", plan->sizes.ep != source->ep},    {" dp ", plan->sizes.dp != source->dp},
        {" stages ", plan->view.stage_bounds > 0},
    };
    const char *words = arena_printf(plan->arena, " %s ", changeable);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (sizes[i].changed && !strstr(words, sizes[i].word))
            refuse("%s: the files of the family %s cannot express another%.*s=; leave that option out",
                   plan->checkpoint->folder->label, plan->checkpoint->family->name,
                   (int)strlen(sizes[i].word) - 1, sizes[i].word);
}

/* ---- Cutting ---- */

static void check_units(Plan *plan, const Param *param, const Cut *cut)
{
    const char *label = plan->checkpoint->folder->label;
    int mp = plan->sizes.mp;
    if (!cut->unit)
        return;
    /* Without grouped queries the two counts are one, and users know it by the plainer name. */
    bool is_heads = !strcmp(cut->unit, "kv_heads") && cut->units == facts_count(&plan->facts, "heads");
    const char *unit = is_heads ? "attention heads" : cut_unit_text(cut);
    if (!cut->units) {
        if (plan->checkpoint->sizes.mp % mp)
            plan_notice(plan,
                        "%s does not record its number of %s, so only divisibility is checked; give heads= "
                        "to be sure that none is cut in two",
                        label, unit);
    } else if (param->whole->shape.size[cut->axis] % cut->units) {
        refuse("%s of %s has shape %s, which cannot hold %" PRId64
               " %s; give the true heads= and kv_heads=, or "
               "restore the missing shards",
               param->name, label, shape_text(plan->arena, &param->whole->shape), cut->units, unit);
    } else if (cut->units % mp) {
        plan_refuse_size("mp=%d does not divide the %" PRId64 " %s of %s", mp, cut->units, unit, label);
    }
}

static void check_divides(const Plan *plan, const Param *param, const Cut *cut)
{
    if (cut_divides(cut, &param->whole->shape, plan->sizes.mp))
        return;
    plan_refuse_size("mp=%d does not divide %s %s of %s (%s)%s", plan->sizes.mp, param->name,
                     shape_text(plan->arena, &param->whole->shape), plan->checkpoint->folder->label,
                     cut_text(plan->arena, cut),
                     cut->is_vocab ? "; if the job pads it, give vocab= and vocab_multiple=" : "");
}

static void check_castable(const Plan *plan, const Param *param)
{
    const DType *dtype = param->whole->dtype;
    if (plan->view.dtype && dtype->floating && !dtype_is_computable(dtype))
        refuse("%s of %s is %s, which dtype= cannot cast; it takes float32, float16 and bfloat16",
               param->name, param->files[0], dtype->name);
}

static void plan_cuts(Plan *plan)
{
    const Params *params = &plan->checkpoint->model.params;
    plan->cuts = NEW_ARRAY(plan->arena, Cut, params->count);
    FOR_EACH(entry, *params) {
        const Param *param = *entry;
        Cut *cut = &plan->cuts[param->index];
        *cut = param->cut;
        if (!param->whole)
            continue;
        const Rule *rule = param_rule(param, plan->checkpoint->family, &plan->facts);
        *cut = cut_from_rule(rule, &plan->facts, param->name, &param->whole->shape);
        check_units(plan, param, cut);
        check_castable(plan, param);
    }

    /* Only now, so that a size the heads forbid is blamed on them. */
    int64_t vocabulary_rows = plan_vocabulary(plan);
    FOR_EACH(param, *params) {
        Cut *cut = &plan->cuts[(*param)->index];
        cut->resize = cut->is_vocab ? vocabulary_rows : 0;
        if ((*param)->whole)
            check_divides(plan, *param, cut);
    }
}

const Logical *plan_piece(Arena *arena, const Plan *plan, const Param *param, int rank)
{
    const Cut *cut = &plan->cuts[param->index];
    int mp = plan->sizes.mp;
    if (cut->copies == COPIES_OWN)
        return param->pieces[source_rank(rank, mp, param->ranks)];
    bool keeps_its_term = cut->copies == COPIES_SUM && param->cut.copies == COPIES_SUM && mp == param->ranks;
    const Logical *piece =
        keeps_its_term ? param->pieces[rank] : cut_piece(arena, cut, param->whole, rank, mp);
    if (!plan->view.dtype || !piece->dtype->floating)
        return piece;
    const Recipe *cast = recipe_cast(arena, logical_bytes(arena, piece), piece->dtype, plan->view.dtype);
    return logical_flat(arena, cast, plan->view.dtype, &piece->shape);
}

/* ---- The whole plan ---- */

static int size_or(int asked, int source)
{
    return asked ? asked : source;
}

static void check_limits(Plan *plan)
{
    const Family *family = plan->checkpoint->family;
    const char *label = plan->checkpoint->folder->label;
    const char *failure = checks_failure(&family->limits, &plan->facts);
    if (failure)
        plan_refuse_size("%s: %s", label, failure);
    FOR_EACH(check, family->notices)
        if (!value_is_true(facts_evaluate(&plan->facts, check->condition)))
            plan_notice(plan, "%s: %s", label, facts_format(&plan->facts, check->message));
}

static void fill_plan(void *argument)
{
    Plan *plan = argument;
    if (*plan->view.as)
        convert_checkpoint(plan);
    const Checkpoint *checkpoint = plan->checkpoint;
    const View *view = &plan->view;
    const Grid *source = &checkpoint->sizes;
    /* One stage has no virtual ones, and stages= without vpp= names real ones. */
    int vpp = size_or(view->vpp, view->pp == 1 || view->stage_bounds ? 1 : source->vpp);
    plan->sizes = (Grid){size_or(view->mp, source->mp), size_or(view->pp, source->pp), vpp,
                         size_or(view->ep, source->ep), size_or(view->dp, source->dp)};
    plan->facts = checkpoint_facts(plan->arena, checkpoint, checkpoint->family, &plan->sizes);
    if (*view->dialect && !*view->as && !value_is_true(facts_get(&plan->facts, "dialects_share_names")))
        refuse("%s: dialect=%s needs as=, the family that it is a dialect of", checkpoint->folder->label,
               view->dialect);
    if (*view->dialect)
        facts_give(&plan->facts, "dialect", object_string(plan->arena, view->dialect));
    if (view->dtype)
        facts_give(&plan->facts, "view_dtype", object_string(plan->arena, view->dtype->name));

    plan_cuts(plan);
    check_limits(plan);
    plan_quantization(plan);
    plan_rewrites(plan);
    checkpoint->layout->place(plan);
    plan_twin_descriptors(plan);
    if (*view->as)
        convert_add_files(plan);
}

static bool is_valid_size(Arena *scratch, const Checkpoint *checkpoint, const View *view, int mp)
{
    Plan plan = {.arena = scratch, .checkpoint = checkpoint, .view = *view, .location = "/"};
    plan.view.mp = mp;
    Error error;
    bool valid = attempt(fill_plan, &plan, &error);
    if (!valid && error.code == ENOMEM)
        refuse_with(&error);
    arena_clear(scratch);
    return valid;
}

size_t plan_valid_sizes(Arena *arena, const Checkpoint *checkpoint, const View *view, int sizes[MAX_RANKS])
{
    int64_t common = 0;
    FOR_EACH(param, checkpoint->model.params)
        if ((*param)->whole && (*param)->cut.axis != NOT_CUT && !(*param)->cut.is_vocab)
            common = greatest_common_divisor((*param)->whole->shape.size[(*param)->cut.axis], common);

    Arena *scratch = arena_child(arena);
    size_t count = 0;
    for (int mp = 1; mp <= MAX_LISTED_SIZE || mp <= checkpoint->sizes.mp; mp++)
        if (common % mp == 0 && is_valid_size(scratch, checkpoint, view, mp))
            sizes[count++] = mp;
    return count;
}

const Plan *plan_make(Arena *arena, const Checkpoint *checkpoint, const View *view, const char *location)
{
    Plan *plan = NEW(arena, Plan);
    *plan = (Plan){.arena = arena, .checkpoint = checkpoint, .view = *view, .location = location};
    Error error;
    if (attempt(fill_plan, plan, &error))
        return plan;
    if (error.code != WRONG_SIZE)
        refuse_with(&error);

    int *sizes = NEW_ARRAY(arena, int, MAX_RANKS);
    Buffer list = {0};
    for (size_t i = 0, count = plan_valid_sizes(arena, checkpoint, view, sizes); i < count; i++)
        buffer_printf(arena, &list, " %d", sizes[i]);
    refuse("%s%s%s", error.message, list.count ? "; valid sizes:" : "", list.count ? list.items : "");
}

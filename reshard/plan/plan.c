#include "reshard/plan/plan.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "reshard/base/pattern.h"
#include "reshard/model/join.h"
#include "reshard/model/masters.h"
#include "reshard/plan/numbering.h"
#include "reshard/plan/quantize.h"
#include "reshard/plan/rewrite.h"
#include "reshard/plan/taken.h"
#include "reshard/plan/uneven.h"
#include "reshard/tensor/low_rank.h"

void plan_add(Plan *plan, VirtualFile file)
{
    file.plan = plan;
    PUSH(plan->arena, plan->files, file);
}

VirtualFile *plan_add_shard(Plan *plan, const char *path, Build *build, const void *subject, int rank)
{
    plan_add(plan, (VirtualFile){.path = path,
                                 .build = build,
                                 .subject = subject,
                                 .place = {.mp = rank},
                                 .rank = arena_printf(plan->arena, "mp=%d", rank)});
    return &plan->files.items[plan->files.count - 1];
}

/* Megatron-LM and DeepSpeed both number tensor-parallel ranks fastest, then data-parallel ranks (and among
 * these, expert ranks), then stages. */
bool file_is_loaded_by(const VirtualFile *file, int rank, int ranks)
{
    const Grid *sizes = &file->plan->sizes;
    if (file->loaded_by == LOADED_BY_UNKNOWN || ranks % (sizes->mp * sizes->pp))
        return false;
    int in_stage = ranks / sizes->pp;
    int dp = rank % in_stage / sizes->mp;
    return file->place.mp == rank % sizes->mp && file->place.pp == rank / in_stage &&
           (file->loaded_by == LOADED_BY_PLACE ? file->place.dp == dp : file->place.ep == dp % sizes->ep);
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

void plan_take_dp(Plan *plan)
{
    if (object_get(plan->model->evidence.root, "dp_world_size"))
        option_take(plan, KEY_DP);
}

/* ---- Cutting ---- */

static void check_units(Plan *plan, const Param *param, const Cut *cut)
{
    const char *label = plan->model->label;
    int mp = plan->sizes.mp;
    if (!cut->unit)
        return;
    /* Without grouped queries the two counts are one, and users know it by the plainer name. */
    bool is_heads = !strcmp(cut->unit, "kv_heads") && cut->units == facts_count(&plan->facts, "heads");
    const char *unit = is_heads ? "attention heads" : cut_unit_text(cut);
    if (!cut->units) {
        if (plan->model->sizes.mp % mp)
            plan_notice(plan,
                        "%s does not record its number of %s, so only divisibility is checked; give heads= "
                        "to be sure that none is cut in two",
                        label, unit);
    } else if (param->value.whole->shape.size[cut->axis] % cut->units) {
        refuse("%s of %s has shape %s, which cannot hold %" PRId64
               " %s; give the true heads= and kv_heads=, or "
               "restore the missing shards",
               param->name, label, shape_text(plan->arena, &param->value.whole->shape), cut->units, unit);
    } else if (cut->units % mp) {
        plan_refuse_size("mp=%d does not divide the %" PRId64 " %s of %s", mp, cut->units, unit, label);
    }
}

static void check_divides(const Plan *plan, const Param *param, const Cut *cut)
{
    if (cut_divides(cut, &param->value.whole->shape, plan->sizes.mp))
        return;
    plan_refuse_size("mp=%d does not divide %s %s of %s (%s)%s", plan->sizes.mp, param->name,
                     shape_text(plan->arena, &param->value.whole->shape), plan->model->label,
                     cut_text(plan->arena, cut),
                     cut->is_vocab ? "; if the job pads it, give vocab= and vocab_multiple=" : "");
}

static void check_castable(Plan *plan, const Param *param)
{
    for (int rank = 0; plan->view.dtype && rank < param->ranks; rank++) {
        const DType *dtype = param->value.pieces[rank]->dtype;
        if (!dtype->floating)
            continue;
        option_take(plan, KEY_DTYPE);
        if (!dtype_is_computable(dtype))
            refuse("%s of %s is %s, which dtype= cannot cast; it takes float32, float16 and bfloat16",
                   param->name, param->files[rank], dtype->name);
    }
}

/* Matrices of 64-bit integers are indices, and those of booleans are masks. */
static bool looks_quantized(Plan *plan)
{
    FOR_EACH(param, plan->model->params) {
        const Logical *tensor = (*param)->value.whole;
        if (tensor && tensor->shape.axes == 2 && pattern_match("(u|)int(8|16|32)", tensor->dtype->name, NULL))
            return true;
    }
    return value_is_true(facts_get(&plan->facts, "is_quantized"));
}

/* A tensor with no rule can only be served piece for piece. In a quantized model it may be a scale, which a
 * cast would spoil. */
static bool needs_rules(Plan *plan)
{
    const Grid *source = &plan->model->sizes;
    return plan->sizes.mp != source->mp || (plan->sizes.ep != source->ep && !plan->model->has_expert_files) ||
           (plan->view.dtype && looks_quantized(plan));
}

static void plan_cuts(Plan *plan)
{
    const Model *model = plan->model;
    if (needs_rules(plan))
        model_require_cuts(plan->arena, model);
    plan->cuts = NEW_ARRAY(plan->arena, const Cut *, model->params.count);
    VECTOR(Cut *) of_vocabulary = {0};
    FOR_EACH(entry, model->params) {
        const Param *param = *entry;
        plan->cuts[param->index] = param->cut;
        if (!param->value.whole)
            continue;
        check_castable(plan, param);
        if (param->cut == &cut_unknown)
            continue;
        const Rule *rule = param_rule(param, model->family, &plan->facts);
        if (!rule) {
            plan->cuts[param->index] = param->cut->widths ? plan_uneven_cut(plan, param) : &cut_replicated;
            continue;
        }
        Cut *cut = rule_cut(rule, &plan->facts, param->name, &param->value.whole->shape);
        plan->cuts[param->index] = cut;
        check_units(plan, param, cut);
        if (cut->is_vocab)
            PUSH(plan->arena, of_vocabulary, cut);
    }
    /* Only now, so that a size the heads forbid is blamed on them. */
    int64_t vocabulary_rows = plan_vocabulary(plan);
    /* A tensor with no rule may be as long as the vocabulary too. */
    if (vocabulary_rows || (model->options->vocab_multiple && !of_vocabulary.count))
        model_require_cuts(plan->arena, model);
    FOR_EACH(cut, of_vocabulary)
        (*cut)->resize = vocabulary_rows;
    FOR_EACH(param, model->params)
        if ((*param)->value.whole)
            check_divides(plan, *param, plan->cuts[(*param)->index]);
}

static bool is_by_rank(const Cut *cut)
{
    return cut->copies == COPIES_OWN || cut->copies == COPIES_UNKNOWN;
}

static const Logical *piece_of(Arena *arena, const Plan *plan, const Param *param, const Sharded *tensor,
                               const Cut *cut, int rank)
{
    int mp = plan->sizes.mp;
    bool keeps_its_term = cut->copies == COPIES_SUM && param->cut->copies == COPIES_SUM && mp == param->ranks;
    /* AutoTP lets some replicas drift apart, and a job that resumes at its own size needs each rank's. */
    bool keeps_its_copy =
        cut == param->stated && mp == param->ranks && plan->model->options->replicas == REPLICAS_CHECK;
    if (is_by_rank(cut) || keeps_its_term || keeps_its_copy)
        return tensor->pieces[source_rank(rank, mp, param->ranks)];
    return cut_piece(arena, cut, tensor->whole, rank, mp);
}

const Logical *plan_state_piece(Arena *arena, const Plan *plan, const Param *param, const State *state,
                                int rank)
{
    return piece_of(arena, plan, param, &state->value, state_cut(state, plan->cuts[param->index]), rank);
}

Shape plan_piece_shape(const Plan *plan, const Param *param, int rank)
{
    const Cut *cut = plan->cuts[param->index];
    if (is_by_rank(cut))
        return param->value.pieces[source_rank(rank, plan->sizes.mp, param->ranks)]->shape;
    return cut_piece_shape(cut, &param->value.whole->shape, rank, plan->sizes.mp);
}

/* Whether replicas=mean may have made it of several ranks' weights, so that no rank's masters match it.
 * Stages have replicas of the embedding, and expert ranks of all but the experts. */
static bool may_be_mean(const Plan *plan, const Param *param)
{
    if (plan->model->options->replicas != REPLICAS_MEAN)
        return false;
    return param->cut->axis == NOT_CUT || param->cut->is_vocab ||
           (plan->source->sizes.ep > 1 && !name_is_of_expert(plan->model->family, param->name));
}

static Sharded weights_of(Arena *arena, const Plan *plan, const Param *param)
{
    bool checks = plan->moves_state && plan->model->state_is_inferred && !may_be_mean(plan, param);
    return (Sharded){checks ? masters_check(arena, param) : param->value.whole, param->value.pieces};
}

const Logical *plan_whole(Arena *arena, const Plan *plan, const Param *param, const State *state)
{
    const Cut *cut = plan->cuts[param->index];
    const Logical *whole = state ? state->value.whole : weights_of(arena, plan, param).whole;
    if (cut->resize)
        whole = logical_resize(arena, whole, cut->vocab_axis, cut->resize);
    bool is_cast = !state && plan->view.dtype && whole->dtype->floating && cut->copies != COPIES_OWN;
    return is_cast ? logical_as_type(arena, whole, plan->view.dtype) : whole;
}

const Logical *plan_piece(Arena *arena, const Plan *plan, const Param *param, int rank)
{
    const Cut *cut = plan->cuts[param->index];
    Sharded weights = weights_of(arena, plan, param);
    const Logical *piece = piece_of(arena, plan, param, &weights, cut, rank);
    if (!plan->view.dtype || !piece->dtype->floating || cut->copies == COPIES_OWN)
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
    const Family *family = plan->model->family;
    const char *label = plan->model->label;
    const char *failure = checks_failure(&family->limits, &plan->facts);
    if (failure)
        plan_refuse_size("%s: %s", label, failure);
    FOR_EACH(check, family->notices)
        if (!value_is_true(facts_evaluate(&plan->facts, check->condition)))
            plan_notice(plan, "%s: %s", label, facts_format(&plan->facts, check->message));
}

void plan_prepare(Plan *plan)
{
    const Model *model = plan->model;
    const View *view = &plan->view;
    const Grid *source = &model->sizes;
    /* One stage has no virtual ones, and stages= without vpp= names real ones. */
    int vpp = size_or(view->vpp, view->pp == 1 || view->stage_bounds ? 1 : source->vpp);
    plan->sizes = (Grid){size_or(view->mp, source->mp), size_or(view->pp, source->pp), vpp,
                         size_or(view->ep, source->ep), size_or(view->dp, source->dp)};
    plan->facts = model_facts_for(plan->arena, model, model->family, &plan->sizes);
    if (*view->dialect && !*view->as && !value_is_true(facts_get(&plan->facts, "dialects_share_names")))
        refuse("%s: dialect=%s needs as= for this family; name the target that has this dialect, or leave it "
               "out",
               model->label, view->dialect);
    if (*view->dialect)
        facts_give(&plan->facts, "dialect", object_string(plan->arena, view->dialect));
    if (view->format == VIEW_TORCH_DIST) {
        facts_give(&plan->facts, "$is_distributed_view", object_bool(plan->arena, true));
        facts_give(&plan->facts, "vocab_fixed", object_bool(plan->arena, true));
    }
    if (view->dtype)
        facts_give(&plan->facts, "view_dtype", object_string(plan->arena, view->dtype->name));

    plan_cuts(plan);
    check_limits(plan);
    plan_quantization(plan);
    plan_rewrites(plan);
}

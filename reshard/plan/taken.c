#include "reshard/plan/taken.h"

#include <inttypes.h>

#include "reshard/model/join.h"
#include "reshard/model/supplied.h"

static bool is_taken(const Plan *plan, OptionKey key)
{
    return plan->taken >> key & 1;
}

void options_check_sizes(const Plan *plan)
{
    const Model *model = plan->model;
    if (plan->sizes.mp > 1 && !is_taken(plan, KEY_MP))
        refuse(
            "%s: this view's files hold whole tensors, so they cannot express mp=%d; leave that option out",
            model->label, plan->sizes.mp);
    const bool changed[] = {
        [KEY_PP] = plan->sizes.pp != model->sizes.pp,
        [KEY_VPP] = plan->sizes.vpp != model->sizes.vpp,
        [KEY_EP] = plan->sizes.ep != model->sizes.ep,
        [KEY_STAGES] = plan->view.stage_bounds > 0,
    };
    for (OptionKey key = 0; key < COUNT_OF(changed); key++)
        if (changed[key] && !is_taken(plan, key))
            refuse("%s: the files of the family %s cannot express another %s=; leave that option out",
                   model->label, model->family->name, key_names[key]);
}

/* ---- Options that give a fact ---- */

typedef struct {
    const Model *source;
    Facts without; /* the source's facts, had the option not been given */
    bool matters;
} Trial;

static void read_without_option(void *argument)
{
    Trial *trial = argument;
    const Family *family = trial->source->family;
    trial->matters = checks_failure(&family->require, &trial->without) != NULL;
    FOR_EACH(entry, trial->source->params) {
        const Param *param = *entry;
        if (trial->matters || !param->value.whole)
            continue;
        const Rule *rule = param_rule(param, family, &trial->without);
        const Cut *cut =
            rule ? rule_cut(rule, &trial->without, param->name, &param->value.whole->shape) : NULL;
        trial->matters =
            cut ? !cut_equal(cut, param->cut) || cut->units != param->cut->units : param->rule != NULL;
    }
}

/* Rules read facts in many ways, so this tries whether the source reads any differently without. */
static bool changes_reading(Trial *trial)
{
    Error error;
    if (attempt_nested(read_without_option, trial, &error))
        return trial->matters;
    return true;
}

/* as= removes the source's padding, so vocab_multiple= may describe that instead of the view's. */
static bool describes_removed_padding(const Plan *plan, int64_t multiple)
{
    int64_t rows = *plan->view.as ? model_vocabulary_rows(plan->source) : 0;
    return rows && rows % (multiple * plan->source->sizes.mp) == 0;
}

static void doubt_fact(Plan *plan, OptionKey key)
{
    const Model *source = plan->source;
    Arena *arena = plan->arena;
    const char *name = key_names[key];
    const char *label = source->label;
    const Object *given = model_option(arena, source, key);
    if (!given || (key == KEY_VOCAB_MULTIPLE && describes_removed_padding(plan, given->integer)))
        return;
    Trial trial = {source, model_facts_without(arena, source, key), false};
    const Object *recorded = facts_get(&trial.without, name);
    if (recorded && object_equal(recorded, given))
        return;

    int64_t count;
    if (object_integer(recorded, &count) &&
        (key == KEY_HEADS || (key == KEY_VOCAB && given->integer < count)))
        doubts_add(arena, &plan->doubts,
                   "%s records %s=%" PRId64 ", and the option %s=%" PRId64 " %s; leave the option out, or if "
                   "the files are wrong, give the fact `%s` in rules=FILE",
                   label, name, count, name, given->integer,
                   key == KEY_VOCAB ? "may drop rows that were trained" : "contradicts that", name);
    else if (!is_taken(plan, key) && !changes_reading(&trial))
        doubts_add(arena, &plan->doubts,
                   "%s=%s is not applied to %s: it changes no tensor of this %s checkpoint; leave it out",
                   name, value_text(arena, given), label, source->family->name);
}

/* ---- All of them ---- */

void options_doubt(Plan *plan)
{
    const Model *source = plan->source;
    const SourceOptions *options = source->options;
    const struct {
        OptionKey key;
        bool is_given;
        const char *reason;
    } others[] = {
        {KEY_DP, plan->sizes.dp != plan->model->sizes.dp, "its files are the same at any data-parallel size"},
        {KEY_DTYPE, plan->view.dtype != NULL, "it has no floating-point weights"},
        {KEY_CONFIG, options->config && !(source->evidence.supplied && source->evidence.supplied->is_needed),
         "this view needs nothing from it"},
        {KEY_BASE, options->base && !plan->view.merged_lora, "only lora=merge reads a base"},
        {KEY_IGNORE, options->ignored.count > 0, "this view leaves out no setting"},
    };
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (others[i].is_given && !is_taken(plan, others[i].key))
            doubts_add(plan->arena, &plan->doubts, "%s= is not applied to %s: %s; leave it out",
                       key_names[others[i].key], source->label, others[i].reason);
    for (OptionKey key = KEY_QKV; key <= KEY_VOCAB_MULTIPLE; key++)
        doubt_fact(plan, key);
}

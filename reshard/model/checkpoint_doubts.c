/* What may be wrong with a checkpoint that was read without a refusal. */
#include "reshard/base/pattern.h"
#include "reshard/model/checkpoint.h"
#include "reshard/model/twins.h"

static bool matches_a_tensor(const Rule *rule, const Model *model)
{
    FOR_EACH(param, model->params)
        if (pattern_match_any(&rule->patterns, (*param)->name, NULL))
            return true;
    return false;
}

/* After a typo in the user's file the built-in rules apply, and those may be what the user meant to fix. */
static void doubt_users_rules(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    const Family *family = checkpoint->model.family;
    const Catalog *catalog = folder->site->catalog;
    const char *file = folder->site->options->source.rules;
    if (!file)
        return;
    if (catalog->own && strcmp(catalog->own->name, family->name) != 0)
        doubts_add(folder->arena, &folder->doubts,
                   "%s is not applied to %s, which was taken for %s; fix its \"detect\", or give family=%s",
                   file, folder->label, family->name, catalog->own->name);
    FOR_EACH(fact, family->unused_facts)
        doubts_add(folder->arena, &folder->doubts,
                   "%s defines the fact `%s`, which no rule of the family %s reads; check its spelling, or "
                   "remove it",
                   file, *fact, family->name);

    bool uses_built_in = false;
    FOR_EACH(param, checkpoint->model.params)
        uses_built_in |= (*param)->rule && !(*param)->rule->is_users;
    FOR_EACH(rule, family->rules)
        if (uses_built_in && rule->is_users && !matches_a_tensor(rule, &checkpoint->model))
            doubts_add(folder->arena, &folder->doubts,
                       "%s: this rule matches no tensor of %s; check its pattern, or remove it", rule->place,
                       folder->label);
}

void checkpoint_doubt(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    const Model *model = &checkpoint->model;
    doubt_users_rules(checkpoint);
    /* Experts that were made from one dense layer start out equal. */
    bool across_sets = model->sizes.ep == 1 && !model->family->weight_files.count && !model->has_expert_files;
    if (!value_is_true(facts_get(&checkpoint->facts, "equal_shards")))
        model_doubt_twins(folder->arena, model, across_sets, &folder->doubts);
}

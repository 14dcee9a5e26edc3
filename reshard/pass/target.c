#include <stdlib.h>
#include <sys/param.h>

#include "reshard/model/join.h"
#include "reshard/model/supplied.h"
#include "reshard/pass/canonical.h"
#include "reshard/pass/rename.h"

/* ---- Choosing the target ---- */

static Facts facts_of_settings(Arena *arena, const Family *family, const Model *canonical)
{
    Facts facts = {.arena = arena, .definitions = &family->facts, .evidence = NEW(arena, Evidence)};
    FOR_EACH(setting, canonical->settings->members)
        facts_give(&facts, object_text(setting->key), setting->value);
    return facts;
}

/* NULL if the model lacks the setting, or is the same without it. */
static const Object *setting_of(const Model *canonical, const char *name)
{
    const SettingRule *setting = architecture_setting(&canonical->family->architecture, name);
    bool counts = setting && (!setting->is_added || strings_contain(&canonical->essential, name));
    return counts ? object_get(canonical->settings, name) : NULL;
}

/* A tensor or setting that the variant lacks counts twice; a setting that it fixes at another value, once. */
static size_t count_differences(Arena *arena, const Family *variant, const Model *canonical)
{
    const Architecture *architecture = &variant->architecture;
    Facts facts = facts_of_settings(arena, variant, canonical);
    size_t count = 0;
    FOR_EACH(tensor, canonical->family->architecture.tensors)
        count +=
            tensor->is_added && !tensor->condition && !canonical_named(&architecture->tensors, tensor->name);
    FOR_EACH(name, canonical->essential)
        count += !architecture_setting(architecture, *name) && value_is_true(setting_of(canonical, *name));
    count *= 2;
    FOR_EACH(fixed, architecture->fixed) {
        const Object *wanted = facts_evaluate(&facts, fixed->value);
        const Object *own = setting_of(canonical, fixed->path);
        const SettingRule *setting = architecture_setting(architecture, fixed->path);
        count += own ? wanted && !object_equal(wanted, own) : setting->is_added && value_is_true(wanted);
    }
    return count;
}

typedef struct {
    const Variant *variant;
    size_t distance;
} Choice;

static int compare_choices(const void *left, const void *right)
{
    const Choice *a = left, *b = right;
    if (a->distance != b->distance)
        return a->distance < b->distance ? -1 : 1;
    return a->variant < b->variant ? -1 : 1;
}

/* The target's variant that differs least from the model. A tie goes to the architecture of config= if the
 * target has model types, or to the source's if the target "keeps_architecture"; and then to the one nearest
 * to the base. check_read_back() later names any difference. */
static const Family *choose_target(Arena *arena, const Catalog *catalog, const Model *canonical,
                                   const char *as)
{
    const Supplied *supplied = canonical->evidence.supplied;
    const char *supplied_name = supplied ? supplied->family->architecture.name : NULL;
    const char *own_name =
        supplied && !supplied->stands_in ? supplied_name : canonical->family->architecture.name;
    const Family *family = catalog_target(arena, catalog, as);
    Arena *scratch = arena_child(arena);
    VECTOR(Choice) choices = {0};
    FOR_EACH(variant, family->variants) {
        const char *wanted = variant->model_type                 ? supplied_name
                             : family->target.keeps_architecture ? own_name
                                                                 : NULL;
        bool is_preferred = wanted && variant->architecture && !strcmp(variant->architecture, wanted);
        PUSH(scratch, choices, (Choice){variant, is_preferred ? 0 : variant_distance(variant)});
    }
    if (choices.count)
        qsort(choices.items, choices.count, sizeof *choices.items, compare_choices);
    const Family *best = NULL;
    size_t fewest = SIZE_MAX;
    for (size_t i = 0; i < choices.count && fewest; i++) {
        const Family *variant = variant_family(choices.items[i].variant);
        size_t count = count_differences(scratch, variant, canonical);
        best = count < fewest ? variant : best;
        fewest = MIN(count, fewest);
    }
    arena_clear(scratch);
    if (!best)
        refuse("%s cannot be presented as=%s: the rules give that target no architecture", canonical->label,
               as);
    return best;
}

/* NULL for a family that has only one. */
static const char *choose_dialect(Arena *arena, const TargetFiles *files, const char *asked)
{
    if (!*asked)
        return files->dialects.count ? files->dialects.items[0] : NULL;
    Buffer names = {0};
    FOR_EACH(dialect, files->dialects) {
        if (!strcmp(*dialect, asked))
            return *dialect;
        buffer_printf(arena, &names, " %s", *dialect);
    }
    refuse("as=%s has no dialect=%s; %s%s", files->as, asked,
           names.count ? "it has:" : "leave that option out", names.count ? names.items : "");
}

/* ---- Its templates ---- */

static void add_templates(Model *target, Facts *facts)
{
    Arena *arena = facts->arena;
    const Family *family = target->family;
    Object *root = object_container(arena, OBJECT_DICT);
    assignments_make(facts, &family->target.shard, root);
    if (family->weights.count)
        object_set(arena, root, family->weights.items[0], object_ordered_dict(arena));
    PUSH(arena, target->templates.sets, shard_set_of(arena, root, target->label));
    Map *files = NEW(arena, Map);
    FOR_EACH(config, family->target.files) {
        Neighbour *file = NEW(arena, Neighbour);
        *file = (Neighbour){.exists = true, .content = object_container(arena, OBJECT_DICT)};
        assignments_make(facts, &config->assignments, file->content);
        map_set(arena, files, config->file, file);
    }
    target->evidence.neighbours = files;
}

/* ---- The model ---- */

static _Noreturn void refuse_setting(const Model *canonical, Facts *target, const char *as, const char *name)
{
    Arena *arena = target->arena;
    const Object *read = facts_get(target, name);
    const Object *own = setting_of(canonical, name);
    refuse("%s has %s, which %s cannot express%s%s", canonical->label,
           own ? arena_printf(arena, "%s=%s", name, value_text(arena, own))
               : arena_printf(arena, "no %s", name),
           as, read ? ": it would be read as " : "", read ? value_text(arena, read) : "");
}

static void check_read_back(const Model *canonical, const Model *target, Facts *reading, const char *as)
{
    const Architecture *architecture = &target->family->architecture;
    FOR_EACH(name, canonical->essential) {
        const Object *written = object_get(canonical->settings, *name);
        const Object *read = facts_get(reading, *name);
        bool is_off = !read && !value_is_true(written) && !architecture_setting(architecture, *name) &&
                      architecture_setting(&canonical->family->architecture, *name)->is_added;
        if (!is_off && (!read || !object_equal(written, read)))
            refuse_setting(canonical, reading, as, *name);
    }
    FOR_EACH(setting, architecture->settings)
        if (setting_is_on(setting, reading) && value_is_true(facts_get(reading, setting->name)) &&
            !setting_of(canonical, setting->name))
            refuse_setting(canonical, reading, as, setting->name);
}

/* The job's own configuration supplies what such files do not show. */
static void give_unrecorded(Arena *arena, const Model *canonical, Model *target)
{
    Facts shown = model_facts(arena, target);
    FOR_EACH(setting, canonical->settings->members)
        if (architecture_setting(&target->family->architecture, object_text(setting->key)) &&
            !facts_get(&shown, object_text(setting->key)))
            object_put(arena, target->given, setting->key, setting->value);
}

const Model *pass_target(Arena *arena, const Model *canonical, const Catalog *catalog, const View *view)
{
    const Family *family = choose_target(arena, catalog, canonical, view->as);
    const char *dialect = choose_dialect(arena, &family->target, view->dialect);
    const char *as =
        arena_printf(arena, "as=%s%s%s", view->as, dialect ? ",dialect=" : "", dialect ? dialect : "");
    if (family->target.is_whole && view->mp > 1)
        refuse("%s holds whole tensors, so it cannot express mp=%d; leave that option out", as, view->mp);

    /* The other options describe the source's tensors. Whole tensors are never padded, whatever its job did.
     */
    SourceOptions *options = NEW(arena, SourceOptions);
    options->vocab_multiple = family->target.is_whole ? 0 : canonical->options->vocab_multiple;
    Model *target = NEW(arena, Model);
    *target = model_new(arena, canonical->label, options);
    target->family = family;
    target->state_is_inferred = canonical->state_is_inferred;
    if (!view->drop_optimizer)
        object_set(arena, target->given, "padded_vocab", object_int(arena, model_vocabulary_rows(canonical)));

    Facts writing = facts_of_settings(arena, family, canonical);
    facts_give_count(&writing, "vocab_multiple", options->vocab_multiple);
    if (view->dtype)
        facts_give(&writing, "weights_dtype", object_string(arena, view->dtype->name));
    if (view->quant)
        facts_give(&writing, "$quant", object_string(arena, view->quant->name));
    object_set(arena, target->given, "$ignored", object_strings(arena, &canonical->options->ignored));
    if (dialect) {
        facts_give(&writing, "dialect", object_string(arena, dialect));
        object_set(arena, target->given, "dialect", object_string(arena, dialect));
    }
    add_templates(target, &writing);
    const Param *unnamed = names_fuse(&family->names, &writing, canonical, target);
    target->templates.sets.items[0]->params = target->params;

    model_collect_evidence(arena, target);
    if (family->target.lacks_settings)
        give_unrecorded(arena, canonical, target);
    Facts reading = model_facts(arena, target);
    check_read_back(canonical, target, &reading, as);
    if (unnamed)
        refuse("%s of %s has no counterpart under %s", unnamed->source_name, unnamed->files[0], as);
    model_join(arena, target, &reading);
    return target;
}

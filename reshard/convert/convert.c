#include "reshard/convert/convert.h"

#include "reshard/convert/neutral.h"
#include "reshard/family/pattern.h"
#include "reshard/layout/layout.h"
#include "reshard/view/rewrite.h"

/* ---- Choosing the target ---- */

static void add_word(Arena *arena, Buffer *list, const char *word)
{
    const char *spaced = arena_printf(arena, " %s", word);
    if (!list->count || !strstr(list->items, spaced))
        buffer_printf(arena, list, "%s", spaced);
}

static void check_known(Arena *arena, const Catalog *catalog, const char *as)
{
    Buffer names = {0};
    FOR_EACH(family, catalog->targets) {
        if (!strcmp((*family)->conversion.as, as))
            return;
        add_word(arena, &names, (*family)->conversion.as);
    }
    refuse("as=%s is not known; there are:%s", as, names.items);
}

static Facts facts_of_traits(Arena *arena, const Family *family, const Neutral *neutral)
{
    Facts facts = {.arena = arena, .definitions = &family->facts, .evidence = NEW(arena, Evidence)};
    FOR_EACH(trait, neutral->traits->members)
        facts_give(&facts, object_text(trait->key), trait->value);
    return facts;
}

static const Family *choose_target(Arena *arena, const Catalog *catalog, const Neutral *neutral,
                                   const char *as)
{
    FOR_EACH(family, catalog->targets) {
        const Conversion *conversion = &(*family)->conversion;
        Facts facts = facts_of_traits(arena, *family, neutral);
        if (!strcmp(conversion->as, as) &&
            (!conversion->suits || value_is_true(facts_evaluate(&facts, conversion->suits))))
            return *family;
    }
    refuse("%s cannot be presented as=%s, which has no architecture with position_kind=%s and norm_kind=%s",
           neutral->label, as, value_text(arena, object_get(neutral->traits, "position_kind")),
           value_text(arena, object_get(neutral->traits, "norm_kind")));
}

/* NULL for a family that has only one. */
static const char *choose_dialect(Arena *arena, const Conversion *conversion, const char *asked)
{
    if (!*asked)
        return conversion->dialects.count ? conversion->dialects.items[0] : NULL;
    Buffer names = {0};
    FOR_EACH(dialect, conversion->dialects) {
        if (!strcmp(*dialect, asked))
            return *dialect;
        add_word(arena, &names, *dialect);
    }
    refuse("as=%s has no dialect=%s; %s%s", conversion->as, asked,
           names.count ? "it has:" : "leave that option out", names.count ? names.items : "");
}

/* ---- Making up the checkpoint ---- */

/* The source's folder, without its configuration files or the options that describe its tensors. Whole
 * tensors are never padded, whatever the source's job did. */
static Folder *make_up_folder(Arena *arena, const Folder *source, const Conversion *conversion)
{
    Options *options = arena_copy(arena, source->site->options, sizeof *options);
    options->source =
        (SourceOptions){.vocab_multiple = conversion->is_whole ? 0 : options->source.vocab_multiple};
    Site *site = arena_copy(arena, source->site, sizeof *site);
    site->options = options;
    Folder *folder = NEW(arena, Folder);
    *folder = (Folder){.arena = arena,
                       .site = site,
                       .path = source->path,
                       .relative = source->relative,
                       .label = source->label,
                       .access = source->access,
                       .sources = source->sources,
                       .absent = source->absent};
    return folder;
}

/* A path that ends in `?` is left out if its value is null. Megatron's `args` is a namespace; any other step
 * of a path is a dict. */
static void assign(Facts *facts, const Assignments *assignments, Object *root)
{
    Arena *arena = facts->arena;
    FOR_EACH(assignment, *assignments) {
        Object *value = facts_evaluate(facts, assignment->value);
        const char *path = assignment->path;
        if (!value && strchr(path, '?'))
            continue;
        Object *holder = root;
        for (const char *dot; (dot = strchr(path, '.')); path = dot + 1) {
            const char *key = arena_copy(arena, path, (size_t)(dot - path));
            if (!object_is_container(object_get(holder, key)))
                object_set(arena, holder, key,
                           strcmp(key, "args") ? object_container(arena, OBJECT_DICT)
                                               : object_namespace(arena));
            holder = object_get(holder, key);
        }
        object_set(arena, holder, arena_copy(arena, path, strcspn(path, "?")),
                   value ? object_clone(arena, value, NULL) : object_none(arena));
    }
}

static void make_up_files(Checkpoint *target, Facts *facts)
{
    Arena *arena = facts->arena;
    const Family *family = target->family;
    Object *root = object_container(arena, OBJECT_DICT);
    assign(facts, &family->conversion.document, root);
    if (family->weights.count)
        object_set(arena, root, family->weights.items[0], object_ordered_dict(arena));
    PUSH(arena, target->sets, shard_set_of(arena, root, target->folder->label));

    FOR_EACH(config, family->conversion.files) {
        Neighbour *file = NEW(arena, Neighbour);
        *file = (Neighbour){.exists = true, .content = object_container(arena, OBJECT_DICT)};
        assign(facts, &config->assignments, file->content);
        map_set(arena, &target->folder->neighbours, config->file, file);
    }
}

static void check_traits_survive(const Neutral *neutral, Checkpoint *target, const char *as)
{
    Arena *arena = target->folder->arena;
    FOR_EACH(name, neutral->essential) {
        const Object *ours = object_get(neutral->traits, *name);
        const Object *theirs = facts_get(&target->facts, *name);
        if (!theirs || !object_equal(ours, theirs))
            refuse("%s has %s=%s, which %s cannot express: it would be read as %s", neutral->label, *name,
                   value_text(arena, ours), as, value_text(arena, theirs));
    }
}

void convert_checkpoint(Plan *plan)
{
    Arena *arena = plan->arena;
    const View *view = &plan->view;
    const Folder *folder = plan->checkpoint->folder;
    check_known(arena, folder->site->catalog, view->as);
    Neutral *neutral = neutral_read(arena, plan->checkpoint, view->as);
    if (view->dtype)
        object_set(arena, neutral->traits, "weights_dtype", object_string(arena, view->dtype->name));
    const Family *family = choose_target(arena, folder->site->catalog, neutral, view->as);
    const char *dialect = choose_dialect(arena, &family->conversion, view->dialect);
    const char *as =
        arena_printf(arena, "as=%s%s%s", view->as, dialect ? ",dialect=" : "", dialect ? dialect : "");
    if (family->conversion.is_whole && view->mp > 1)
        refuse("%s holds whole tensors, so it cannot express mp=%d; leave that option out", as, view->mp);

    Checkpoint *target = checkpoint_add(make_up_folder(arena, folder, &family->conversion),
                                        layout_named(family->layout), NULL);
    target->family = family;
    Facts facts = facts_of_traits(arena, family, neutral);
    facts_give_count(&facts, "vocab_multiple", target->folder->site->options->source.vocab_multiple);
    if (dialect) {
        facts_give(&facts, "dialect", object_string(arena, dialect));
        object_set(arena, target->given, "dialect", object_string(arena, dialect));
    }
    make_up_files(target, &facts);
    const Part *homeless = neutral_write(neutral, target, &facts);

    checkpoint_assume(target, family);
    check_traits_survive(neutral, target, as);
    if (homeless)
        refuse("%s of %s has no counterpart under %s", homeless->origin->name, homeless->origin->files[0],
               as);
    checkpoint_lift(target);
    if (target->layout->adopt)
        target->layout->adopt(target);
    plan->checkpoint = target;
}

/* ---- The files around the shards ---- */

static const Recipe *build_tracker(Arena *arena, const VirtualFile *file)
{
    return recipe_literal(arena, file->subject, strlen(file->subject));
}

void convert_add_files(Plan *plan)
{
    const Checkpoint *target = plan->checkpoint;
    const Conversion *conversion = &target->family->conversion;
    if (conversion->tag)
        FOR_EACH(file, plan->files)
            file->path = path_join(plan->arena, conversion->tag, file->path);
    if (conversion->tracker)
        plan_add(plan, (VirtualFile){.path = conversion->tracker,
                                     .build = build_tracker,
                                     .subject = conversion->tag,
                                     .is_tracker = true});
    FOR_EACH(config, conversion->files) {
        const Neighbour *file = map_get(&target->folder->neighbours, config->file);
        plan_add_json(plan, config->file, file->content, NULL);
    }
}

bool convert_outdates(const Plan *plan, const char *name)
{
    return pattern_match_any(&plan->checkpoint->family->conversion.stale, name, NULL);
}

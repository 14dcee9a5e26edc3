#include "reshard/rules/catalog.h"

#include "reshard/rules/loader.h"
#include "reshard/rules/users_keys.h"

enum { MAX_RULES_SIZE = 1 << 20 };

typedef VECTOR(FamilyFiles *) FamilyList;

typedef struct FamilyLists {
    FamilyList families;   /* the user's first */
    FamilyList considered; /* of these, the chosen one, or else those that can be detected */
    FamilyList in_ranks;   /* see catalog_in_ranks() */
    FamilyList targets;    /* those that as= can name */
} FamilyLists;

static Families read_families(Arena *arena, const FamilyList *list)
{
    Families families = {0};
    FOR_EACH(files, *list)
        PUSH(arena, families, family_read(*files));
    return families;
}

/* ---- A user's file, whose mistakes are reported at start-up ---- */

static void add_users_architecture(RulesLoader *loader, const RulesFile *file)
{
    if (rules_files_find(&loader->architectures, file->defines))
        refuse("%s: the architecture %s is built in; give yours another name, and let it extend that one",
               file->name, file->defines);
    PUSH(loader->arena, loader->architectures, file);
}

static void read_all_variants(const FamilyList *list)
{
    FOR_EACH(files, *list)
        FOR_EACH(variant, family_read(*files)->variants)
            variant_family(variant);
}

/* A fact that only other families define is null, but one that none defines is a mistake. */
static void check_fact_uses(const RulesLoader *loader)
{
    FOR_EACH(use, loader->uses)
        if (!fact_is_built_in(use->name) && !map_get(&loader->defined, use->name))
            refuse("%s: there is no fact `%s`; define it under \"facts\", or put text in 'single quotes'",
                   use->place, use->name);
}

/* An architecture can count only on the keys that its bases read, and a family on any. Nothing extends a
 * user's file, so an abstract one is never read. */
static void check_users_keys(RulesLoader *loader, const RulesFile *file)
{
    if (object_get(file->root, "abstract"))
        return;
    RulesFiles others = {0};
    if (file->is_architecture)
        lineage_add(loader->arena, &loader->architectures, file, &others);
    else
        FOR_EACH(architecture, loader->architectures)
            PUSH(loader->arena, others, *architecture);
    FOR_EACH(family, loader->built_in)
        PUSH(loader->arena, others, *family);
    Parser parser = loader_parser(loader, NULL, file);
    users_keys_check(&parser, &others);
}

/* ---- Loading ---- */

static void add_new(Arena *arena, Strings *known, const char *text)
{
    if (!strings_contain(known, text))
        PUSH(arena, *known, text);
}

/* A file with no layout is only there to be extended. */
static void add_built_in(RulesLoader *loader, FamilyLists *lists, const RulesFile *additions)
{
    FOR_EACH(file, loader->built_in) {
        FamilyFiles *files = family_files(loader, *file, NULL, NULL);
        if (object_path((*file)->root, "convert.as"))
            PUSH(loader->arena, lists->targets, files);
        if (files->outline->layout)
            PUSH(loader->arena, lists->families,
                 additions ? family_files(loader, *file, NULL, additions) : files);
    }
}

static void add_considered(RulesLoader *loader, Catalog *catalog, FamilyLists *lists,
                           const RulesFile *additions)
{
    Arena *arena = loader->arena;
    const RulesFile *base = rules_files_find(&loader->built_in, DEFAULT_BASE);
    FOR_EACH(entry, lists->families) {
        FamilyFiles *files = *entry;
        bool is_chosen = catalog->chosen && files->family == catalog->chosen;
        if (!files->outline->layout ||
            (catalog->chosen ? !is_chosen : !object_get(files->file->root, "detect")))
            continue;
        PUSH(arena, lists->considered, files);
        if (rules_files_find(&files->lineage, DEFAULT_BASE))
            continue;
        FamilyFiles *in_ranks = family_files(loader, files->file, base, additions);
        in_ranks->outline = catalog->any_in_ranks;
        PUSH(arena, lists->in_ranks, in_ranks);
        if (is_chosen)
            catalog->chosen_in_ranks = family_read(in_ranks);
    }
}

static void add_file_names(Arena *arena, Catalog *catalog, const FamilyLists *lists)
{
    FOR_EACH(files, lists->considered)
        if (family_has_layout((*files)->outline, "ranks"))
            FOR_EACH(pattern, (*files)->outline->shards)
                add_new(arena, &catalog->shards, *pattern);
    FOR_EACH(files, lists->families) {
        FOR_EACH(pattern, (*files)->outline->weight_files)
            add_new(arena, &catalog->weight_files, *pattern);
        FOR_EACH(config, (*files)->outline->configs)
            add_new(arena, &catalog->configs, config->file);
    }
}

const Catalog *catalog_parse(Arena *arena, const char *rules, const char *text, size_t size,
                             const char *family)
{
    RulesLoader *loader = loader_new(arena);
    Catalog *catalog = NEW(arena, Catalog);
    FamilyLists *lists = NEW(arena, FamilyLists);
    catalog->lists = lists;
    RulesFile *users = rules ? rules_file_parse(arena, rules, text, size) : NULL;
    const RulesFile *additions = NULL;
    if (users) {
        users->is_users = true;
        if (users->is_architecture)
            add_users_architecture(loader, users);
        FOR_EACH(file, loader->architectures) {
            Parser parser = loader_parser(loader, NULL, *file);
            architecture_check(&parser);
        }
    }
    if (users && !users->defines) {
        if (object_get(users->root, "extends") || object_get(users->root, "detect"))
            refuse("%s: \"extends\" and \"detect\" describe a family; name it with \"family\"", rules);
        additions = users;
    } else if (users && !users->is_architecture) {
        PUSH(loader->arena, lists->families, family_files(loader, users, NULL, NULL));
        catalog->own = family_read(lists->families.items[0]);
        catalog->chosen = catalog->own->detect ? NULL : catalog->own;
    }
    add_built_in(loader, lists, additions);

    catalog->any_in_ranks = catalog_find(catalog, DEFAULT_BASE);
    catalog->any = catalog_find(catalog, "transformers");
    if (family) {
        catalog->chosen = catalog_find(catalog, family);
        if (!catalog->chosen || !catalog->chosen->layout)
            refuse("family=%s is not known; there are:%s", family,
                   rules_files_names(arena, &loader->built_in));
    }
    add_considered(loader, catalog, lists, additions);
    add_file_names(arena, catalog, lists);
    if (users) {
        read_all_variants(&lists->families);
        read_all_variants(&lists->in_ranks);
        check_fact_uses(loader);
        check_users_keys(loader, users);
    }
    return catalog;
}

const Catalog *catalog_load(Arena *arena, const char *rules, const char *family)
{
    if (!rules)
        return catalog_parse(arena, NULL, NULL, 0, family);
    Arena *scratch = arena_child(arena);
    const Recipe *file = recipe_source(scratch, source_open(scratch, rules, rules));
    if (recipe_size(file) > MAX_RULES_SIZE)
        refuse("%s is too large to be a rules file; the limit is %d MiB", rules, MAX_RULES_SIZE >> 20);
    size_t size = recipe_size(file);
    const char *text = recipe_load(arena, file);
    arena_clear(scratch);
    return catalog_parse(arena, rules, text, size, family);
}

/* ---- Asking ---- */

const Family *catalog_find(const Catalog *catalog, const char *name)
{
    FOR_EACH(files, catalog->lists->families)
        if (!strcmp((*files)->outline->name, name))
            return family_read(*files);
    return NULL;
}

Families catalog_families(Arena *arena, const Catalog *catalog)
{
    return read_families(arena, &catalog->lists->families);
}

Families catalog_in_ranks(Arena *arena, const Catalog *catalog)
{
    return read_families(arena, &catalog->lists->in_ranks);
}

Families catalog_candidates(Arena *arena, const Catalog *catalog, const char *layout, const char *shards)
{
    Families families = {0};
    FOR_EACH(files, catalog->lists->considered) {
        const Family *outline = (*files)->outline;
        if ((!layout || family_has_layout(outline, layout)) &&
            (!shards || strings_contain(&outline->shards, shards)))
            PUSH(arena, families, family_read(*files));
    }
    return families;
}

static const char *target_name(const FamilyFiles *files)
{
    return object_text(object_path(files->file->root, "convert.as.name"));
}

const Family *catalog_find_target(const Catalog *catalog, const char *as)
{
    FOR_EACH(files, catalog->lists->targets)
        if (!strcmp(target_name(*files), as))
            return family_read(*files);
    return NULL;
}

const Family *catalog_target(Arena *arena, const Catalog *catalog, const char *as)
{
    const Family *target = catalog_find_target(catalog, as);
    if (target)
        return target;
    Buffer names = {0};
    FOR_EACH(files, catalog->lists->targets)
        buffer_printf(arena, &names, " %s", target_name(*files));
    refuse("as=%s is not known; there are:%s", as, names.items);
}

const Family *catalog_for_config(Arena *arena, const Catalog *catalog, const Evidence *evidence)
{
    FOR_EACH(files, catalog->lists->families) {
        if (!family_is_hugging_face((*files)->outline))
            continue;
        const Family *family = family_read(*files);
        Facts facts = {.arena = arena, .definitions = &family->facts, .evidence = evidence};
        if (value_is_true(facts_evaluate(&facts, family->detect)))
            return family_of_type(family, facts_get(&facts, "model_type"));
    }
    return NULL;
}

#include "reshard/rules/catalog.h"

#include <pthread.h>

#include "reshard/rules/users_facts.h"
#include "reshard/rules/users_keys.h"

enum { MAX_RULES_SIZE = 1 << 20 };

typedef struct {
    Arena *arena;
    RulesFiles built_in; /* the families */
    RulesFiles architectures;
    const RulesFile *additions; /* a user's file that names no family, or NULL */
    Buffer frameworks;
    Map defined;
    FactUses uses;
    pthread_mutex_t lock; /* over all of this, once the catalog is loaded */
} Loader;

typedef struct VariantFiles {
    Loader *loader;
    const Family *parent;
    const RulesFile *file;
    RulesFiles lineage, architecture;
    Object *model_types;  /* of all the parent's variants */
    const Family *family; /* once it is read */
} VariantFiles;

static Parser parser_of(Loader *loader, Family *family, const RulesFile *file)
{
    return (Parser){loader->arena, family, file, &loader->uses, &loader->defined, loader->frameworks.items};
}

/* The first file of a lineage to have this key, which is its last; or NULL. */
static const RulesFile *first_with(const RulesFiles *lineage, const char *key)
{
    for (size_t i = lineage->count; i-- > 0;)
        if (object_get(lineage->items[i]->root, key))
            return lineage->items[i];
    return NULL;
}

static Framework framework_of(Loader *loader, const RulesFiles *lineage)
{
    Parser parser = parser_of(loader, NULL, first_with(lineage, "framework"));
    if (!parser.file)
        return (Framework){0};
    const Object *json = read_object(&parser, object_get(parser.file->root, "framework"),
                                     "name configuration layer_prefix model_types states_cuts");
    return (Framework){read_text(&parser, read_member(&parser, json, "name")),
                       read_text(&parser, read_member(&parser, json, "configuration")),
                       read_pattern(&parser, read_member(&parser, json, "layer_prefix")),
                       read_flag(&parser, object_get(json, "model_types")),
                       read_flag(&parser, object_get(json, "states_cuts"))};
}

/* The architecture that a file names, with its bases before it; empty if `named_by` is NULL. */
static RulesFiles architecture_of(Loader *loader, const RulesFile *named_by)
{
    RulesFiles files = {0};
    Parser parser = parser_of(loader, NULL, named_by);
    if (!parser.file)
        return files;
    const Object *name = object_get(parser.file->root, "architecture");
    const RulesFile *file = rules_files_find(&loader->architectures, read_text(&parser, name));
    if (!file)
        parser_refuse(&parser, name, "there is no architecture \"%s\"; there are:%s", object_text(name),
                      rules_files_names(loader->arena, &loader->architectures));
    lineage_add(loader->arena, &loader->architectures, file, &files);
    return files;
}

static bool inherits(const Loader *loader, const RulesFile *file, const RulesFile *base)
{
    RulesFiles lineage = {0};
    lineage_add(loader->arena, &loader->built_in, file, &lineage);
    return base->is_users || rules_files_find(&lineage, base->defines);
}

/* The settings describe a model of the `first` architecture, so they predict no shape of this one. */
static void add_further_architecture(Loader *loader, Parser *parser, const RulesFile *named_by,
                                     const RulesFiles *first)
{
    RulesFiles further = architecture_of(loader, named_by);
    if (rules_files_find(first, further.items[further.count - 1]->defines))
        return;
    size_t rule = parser->family->rules.count;
    architecture_read(parser, &further);
    for (; rule < parser->family->rules.count; rule++)
        parser->family->rules.items[rule].shape.count = 0;
}

/* The user's files come first. The architecture's come before the built-in family that brings it in. If the
 * user extends families of several architectures, each of the others keeps its place too. */
static Family *read_variant(Loader *loader, const RulesFile *file, const RulesFiles *lineage,
                            const RulesFiles *architecture)
{
    Arena *arena = loader->arena;
    Family *family = NEW(arena, Family);
    Parser parser = parser_of(loader, family, file);
    family->name = file->defines;
    family->framework = framework_of(loader, lineage);
    family->detect = read_expr(&parser, object_get(file->root, "detect"));
    const RulesFile *named_by = first_with(lineage, "architecture");
    bool has_architecture = !architecture->count;
    for (size_t i = lineage->count; i-- > 0;) {
        const RulesFile *next = lineage->items[i];
        if (!has_architecture && !next->is_users && (!file->is_users || inherits(loader, next, named_by))) {
            architecture_read(&parser, architecture);
            has_architecture = true;
        } else if (file->is_users && next != named_by && object_get(next->root, "architecture")) {
            add_further_architecture(loader, &parser, next, architecture);
        }
        parser.file = lineage->items[i];
        read_sections(&parser, parser.file->root, family_sections);
        if (parser.file != file && parser.file != loader->additions)
            PUSH(arena, family->lineage, parser.file->defines);
    }
    family_note_users_facts(arena, family, lineage, architecture);
    return family;
}

static void take_files(Family *family, const Family *files)
{
    family->layout = files->layout;
    family->shards = files->shards;
    family->weights = files->weights;
}

static void read_variant_files(void *argument)
{
    VariantFiles *files = argument;
    Loader *loader = files->loader;
    Family *family = read_variant(loader, files->file, &files->lineage, &files->architecture);
    Parser parser = parser_of(loader, family, files->file);
    define_fact(&parser, "$model_types", expr_constant(loader->arena, files->model_types));
    take_files(family, files->parent);
    files->family = family;
}

const Family *variant_family(const Variant *variant)
{
    VariantFiles *files = variant->files;
    Error error;
    pthread_mutex_lock(&files->loader->lock);
    bool is_read = files->family || attempt(read_variant_files, files, &error);
    pthread_mutex_unlock(&files->loader->lock);
    if (!is_read)
        refuse_with(&error);
    return files->family;
}

/* One for each architecture that is or extends the family's, and has a section for its framework. */
static void add_variants(Loader *loader, Family *family, const RulesFile *file, const RulesFiles *lineage)
{
    Arena *arena = loader->arena;
    VariantFiles shared = {loader, family, file, *lineage, .family = family};
    if (!family->framework.has_model_types)
        PUSH(arena, family->variants,
             (Variant){family->architecture.name, NULL, arena_copy(arena, &shared, sizeof shared)});
    if (!family->framework.name || !family->layout || !family->architecture.name)
        return;
    shared.family = NULL;
    shared.model_types = object_container(arena, OBJECT_LIST);
    Parser parser = parser_of(loader, family, file);
    define_fact(&parser, "$model_types", expr_constant(arena, shared.model_types));
    FOR_EACH(architecture, loader->architectures) {
        const Object *section = object_get((*architecture)->root, family->framework.name);
        if (!section || object_get((*architecture)->root, "abstract"))
            continue;
        VariantFiles *files = arena_copy(arena, &shared, sizeof shared);
        lineage_add(arena, &loader->architectures, *architecture, &files->architecture);
        if (!rules_files_find(&files->architecture, family->architecture.name))
            continue;
        Object *type = object_get(section, "model_type");
        if (type)
            object_append(arena, shared.model_types, type);
        PUSH(arena, family->variants, (Variant){(*architecture)->defines, object_text(type), files});
    }
}

static void read_all_variants(const Families *families)
{
    FOR_EACH(family, *families)
        FOR_EACH(variant, (*family)->variants)
            variant_family(variant);
}

/* `base`, unless NULL, is extended after all that the file extends. */
static Family *read_family(Loader *loader, const RulesFile *file, const RulesFile *base)
{
    RulesFiles lineage = {0};
    if (base)
        lineage_add(loader->arena, &loader->built_in, base, &lineage);
    lineage_add(loader->arena, &loader->built_in, file, &lineage);
    if (loader->additions)
        PUSH(loader->arena, lineage, loader->additions);
    RulesFiles architecture = architecture_of(loader, first_with(&lineage, "architecture"));
    Family *family = read_variant(loader, file, &lineage, &architecture);
    add_variants(loader, family, file, &lineage);
    return family;
}

/* Any other is only there to be extended. */
static bool has_layout(const Loader *loader, const RulesFile *file)
{
    RulesFiles lineage = {0};
    lineage_add(loader->arena, &loader->built_in, file, &lineage);
    return first_with(&lineage, "layout");
}

/* A fact that only other families define is null, but one that none defines is a slip. */
static void check_fact_uses(const Loader *loader)
{
    FOR_EACH(use, loader->uses)
        if (!fact_is_built_in(use->name) && !map_get(&loader->defined, use->name))
            refuse("%s: there is no fact `%s`; define it under \"facts\", or put text in 'single quotes'",
                   use->place, use->name);
}

/* An architecture can count only on the keys that its bases read, and a family on any. Nothing extends a
 * user's file, so an abstract one is never read. */
static void check_users_keys(Loader *loader, const RulesFile *file)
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
    Parser parser = parser_of(loader, NULL, file);
    users_keys_check(&parser, &others);
}

static void add_in_ranks(Loader *loader, Catalog *catalog, const RulesFile *own)
{
    const Family *files = catalog_find(catalog, DEFAULT_BASE);
    FOR_EACH(entry, catalog->families) {
        const Family *family = *entry;
        if (!family->layout || !catalog_considers(catalog, family, family->layout) || family == files ||
            strings_contain(&family->lineage, DEFAULT_BASE))
            continue;
        const RulesFile *file =
            own && family == catalog->own ? own : rules_files_find(&loader->built_in, family->name);
        Family *in_ranks = read_family(loader, file, rules_files_find(&loader->built_in, DEFAULT_BASE));
        take_files(in_ranks, files);
        PUSH(loader->arena, catalog->in_ranks, in_ranks);
        if (family == catalog->chosen)
            catalog->chosen_in_ranks = in_ranks;
    }
}

static void add_targets(Loader *loader, Catalog *catalog)
{
    bool is_as_built_in = !loader->additions && !catalog->own;
    loader->additions = NULL;
    FOR_EACH(file, loader->built_in)
        if (object_path((*file)->root, "convert.as"))
            PUSH(loader->arena, catalog->targets,
                 is_as_built_in ? catalog_find(catalog, (*file)->defines) : read_family(loader, *file, NULL));
}

static void add_built_in(Loader *loader)
{
    Arena *arena = loader->arena;
    buffer_append(arena, &loader->frameworks, "", 0);
    for (const struct EmbeddedRules *embedded = embedded_rules; embedded->name; embedded++) {
        RulesFile *file = rules_file_parse(arena, embedded->name, embedded->text, strlen(embedded->text));
        if (file->is_architecture) /* some have the name of a family */
            file->name = arena_printf(arena, "architectures/%s", file->name);
        RulesFiles *files = file->is_architecture ? &loader->architectures : &loader->built_in;
        PUSH(arena, *files, file);
        if (object_path(file->root, "framework.name"))
            buffer_printf(arena, &loader->frameworks, " %s",
                          object_text(object_path(file->root, "framework.name")));
    }
}

static void add_users_architecture(Loader *loader, const RulesFile *file)
{
    if (rules_files_find(&loader->architectures, file->defines))
        refuse("%s: the architecture %s is built in; give yours another name, and let it extend that one",
               file->name, file->defines);
    PUSH(loader->arena, loader->architectures, file);
}

const Catalog *catalog_parse(Arena *arena, const char *rules, const char *text, size_t size,
                             const char *family)
{
    Loader *loader = NEW(arena, Loader);
    *loader = (Loader){.arena = arena_child(arena), .lock = PTHREAD_MUTEX_INITIALIZER};
    add_built_in(loader);
    Catalog *catalog = NEW(arena, Catalog);
    RulesFile *users = rules ? rules_file_parse(arena, rules, text, size) : NULL;
    RulesFile *own = users;
    if (own)
        own->is_users = true;
    if (own && own->is_architecture) {
        add_users_architecture(loader, own);
        own = NULL;
    }
    FOR_EACH(file, loader->architectures) {
        Parser parser = parser_of(loader, NULL, *file);
        architecture_check(&parser);
    }
    if (own && own->defines) {
        catalog->own = read_family(loader, own, NULL);
        catalog->chosen = catalog->own->detect ? NULL : catalog->own;
        PUSH(arena, catalog->families, catalog->own);
    } else if (own && (object_get(own->root, "extends") || object_get(own->root, "detect"))) {
        refuse("%s: \"extends\" and \"detect\" describe a family; name it with \"family\"", rules);
    } else {
        loader->additions = own;
    }
    FOR_EACH(file, loader->built_in)
        if (has_layout(loader, *file))
            PUSH(arena, catalog->families, read_family(loader, *file, NULL));

    catalog->any_in_ranks = catalog_find(catalog, DEFAULT_BASE);
    catalog->any = catalog_find(catalog, "transformers");
    if (family) {
        catalog->chosen = catalog_find(catalog, family);
        if (!catalog->chosen || !catalog->chosen->layout)
            refuse("family=%s is not known; there are:%s", family,
                   rules_files_names(arena, &loader->built_in));
    }
    add_in_ranks(loader, catalog, own);
    if (users) { /* whose mistakes must show now */
        read_all_variants(&catalog->families);
        read_all_variants(&catalog->in_ranks);
        check_fact_uses(loader);
        check_users_keys(loader, users);
    }
    add_targets(loader, catalog);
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

const Family *catalog_find(const Catalog *catalog, const char *name)
{
    FOR_EACH(family, catalog->families)
        if (!strcmp((*family)->name, name))
            return *family;
    return NULL;
}

const Family *catalog_for_config(Arena *arena, const Catalog *catalog, const Evidence *evidence)
{
    FOR_EACH(family, catalog->families) {
        Facts facts = {.arena = arena, .definitions = &(*family)->facts, .evidence = evidence};
        if (!family_is_hugging_face(*family) || !value_is_true(facts_evaluate(&facts, (*family)->detect)))
            continue;
        const Family *variant = family_of_type(*family, facts_get(&facts, "model_type"));
        return variant ? variant : *family;
    }
    return NULL;
}

bool catalog_considers(const Catalog *catalog, const Family *family, const char *layout)
{
    bool eligible = catalog->chosen ? family == catalog->chosen : family->detect != NULL;
    return eligible && family->layout && !strcmp(family->layout, layout);
}

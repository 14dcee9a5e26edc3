#include "reshard/family/catalog.h"

#include "reshard/family/reader.h"
#include "reshard/format/json.h"

enum { MAX_RULES_SIZE = 1 << 20 };

/* What a user's family extends if it does not say. */
static const char DEFAULT_BASE[] = "deepspeed-files";

typedef VECTOR(const RulesFile *) RulesFiles;

static const RulesFile *parse_file(Arena *arena, const char *name, const char *text, size_t size)
{
    RulesFile *file = NEW(arena, RulesFile);
    file->name = name;
    file->phrases = NEW(arena, Map);
    file->root = json_read(arena, text, size, name, &file->lines);
    Reader reader = {.arena = arena, .file = file};
    check_sections(&reader);
    if (object_get(file->root, "family"))
        read_text(&reader, object_get(file->root, "family"));
    return file;
}

static const char *family_of(const RulesFile *file)
{
    return object_text(object_get(file->root, "family"));
}

static const char *list_names(Arena *arena, const RulesFiles *files)
{
    Buffer names = {0};
    FOR_EACH(file, *files)
        if (object_get((*file)->root, "detect"))
            buffer_printf(arena, &names, " %s", family_of(*file));
    return names.items;
}

static const RulesFile *find_file(const RulesFiles *files, const char *family)
{
    FOR_EACH(file, *files)
        if (!strcmp(family_of(*file), family))
            return *file;
    return NULL;
}

/* Appends what `file` extends and then `file`, each once. Read backwards, that puts every file before its
 * bases, and an earlier base before a later one. */
static void add_lineage(Arena *arena, const RulesFiles *built_in, const RulesFile *file, RulesFiles *lineage)
{
    FOR_EACH(earlier, *lineage)
        if (*earlier == file)
            return;
    Reader reader = {.arena = arena, .file = file};
    Object *extends = object_get(file->root, "extends");
    Strings bases = {0};
    if (extends)
        read_texts(&reader, extends, &bases);
    else if (find_file(built_in, family_of(file)) != file)
        PUSH(arena, bases, DEFAULT_BASE);
    for (size_t i = bases.count; i-- > 0;) {
        const RulesFile *base = find_file(built_in, bases.items[i]);
        if (!base)
            reader_refuse(&reader, extends, "there is no family \"%s\"; there are:%s", bases.items[i],
                          list_names(arena, built_in));
        add_lineage(arena, built_in, base, lineage);
    }
    PUSH(arena, *lineage, file);
}

typedef struct {
    Arena *arena;
    RulesFiles built_in;
    const RulesFile *additions; /* a user's file that names no family, or NULL */
    Map defined;                /* every fact that some family defines */
    FactUses uses;
} Loader;

static const Family *read_family(Loader *loader, const RulesFile *file)
{
    Arena *arena = loader->arena;
    RulesFiles lineage = {0};
    add_lineage(arena, &loader->built_in, file, &lineage);
    if (loader->additions)
        PUSH(arena, lineage, loader->additions);

    Family *family = NEW(arena, Family);
    family->name = family_of(file);
    Reader reader = {.arena = arena, .family = family, .file = file, .uses = &loader->uses};
    family->detect = read_expr(&reader, object_get(file->root, "detect"));
    for (size_t i = lineage.count; i-- > 0;) {
        reader.file = lineage.items[i];
        read_sections(&reader);
        if (reader.file != file && reader.file != loader->additions)
            PUSH(arena, family->lineage, family_of(reader.file));
        const Object *facts = object_get(reader.file->root, "facts");
        if (facts)
            FOR_EACH(fact, facts->members)
                map_set(arena, &loader->defined, object_text(fact->key), family);
    }
    return family;
}

/* A fact that only other families define is null, but one that none defines is a slip. */
static void check_fact_uses(const Loader *loader)
{
    FOR_EACH(use, loader->uses)
        if (!fact_is_built_in(use->name) && !map_get(&loader->defined, use->name))
            refuse("%s: there is no fact `%s`; define it under \"facts\", or put text in 'single quotes'",
                   use->place, use->name);
}

static void add_targets(Loader *loader, Catalog *catalog)
{
    loader->additions = NULL;
    FOR_EACH(file, loader->built_in)
        if (object_path((*file)->root, "convert.as"))
            PUSH(loader->arena, catalog->targets, read_family(loader, *file));
}

const Catalog *catalog_parse(Arena *arena, const char *rules, const char *text, size_t size,
                             const char *family)
{
    Loader loader = {.arena = arena};
    for (const struct EmbeddedRules *file = embedded_rules; file->name; file++)
        PUSH(arena, loader.built_in, parse_file(arena, file->name, file->text, strlen(file->text)));

    Catalog *catalog = NEW(arena, Catalog);
    const RulesFile *own = rules ? parse_file(arena, rules, text, size) : NULL;
    if (own && family_of(own)) {
        catalog->own = read_family(&loader, own);
        catalog->chosen = catalog->own->detect ? NULL : catalog->own;
        PUSH(arena, catalog->families, catalog->own);
    } else if (own && (object_get(own->root, "extends") || object_get(own->root, "detect"))) {
        refuse("%s: \"extends\" and \"detect\" describe a family; name it with \"family\"", rules);
    } else {
        loader.additions = own;
    }
    FOR_EACH(file, loader.built_in)
        PUSH(arena, catalog->families, read_family(&loader, *file));
    add_targets(&loader, catalog);
    check_fact_uses(&loader);

    if (family) {
        catalog->chosen = catalog_find(catalog, family);
        if (!catalog->chosen || !catalog->chosen->layout)
            refuse("family=%s is not known; there are:%s", family, list_names(arena, &loader.built_in));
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

const Family *catalog_find(const Catalog *catalog, const char *name)
{
    FOR_EACH(family, catalog->families)
        if (!strcmp((*family)->name, name))
            return *family;
    return NULL;
}

bool catalog_considers(const Catalog *catalog, const Family *family, const char *layout)
{
    bool eligible = catalog->chosen ? family == catalog->chosen : family->detect != NULL;
    return eligible && family->layout && !strcmp(family->layout, layout);
}

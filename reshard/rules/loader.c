#include "reshard/rules/loader.h"

#include "reshard/rules/catalog.h"
#include "reshard/rules/users_facts.h"

RulesLoader *loader_new(Arena *arena)
{
    RulesLoader *loader = NEW(arena, RulesLoader);
    arena = arena_child(arena);
    *loader = (RulesLoader){.arena = arena, .lock = PTHREAD_MUTEX_INITIALIZER};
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
    return loader;
}

Parser loader_parser(RulesLoader *loader, Family *family, const RulesFile *file)
{
    return (Parser){loader->arena, family, file, &loader->uses, &loader->defined, loader->frameworks.items};
}

/* ---- One family with one architecture ---- */

/* The last file of the lineage that has this key, since that one overrides the others; or NULL. */
static const RulesFile *last_with(const RulesFiles *lineage, const char *key)
{
    for (size_t i = lineage->count; i-- > 0;)
        if (object_get(lineage->items[i]->root, key))
            return lineage->items[i];
    return NULL;
}

static Framework framework_of(RulesLoader *loader, const RulesFiles *lineage)
{
    Parser parser = loader_parser(loader, NULL, last_with(lineage, "framework"));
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
static RulesFiles architecture_of(RulesLoader *loader, const RulesFile *named_by)
{
    RulesFiles files = {0};
    if (!named_by)
        return files;
    Parser parser = loader_parser(loader, NULL, named_by);
    const Object *name = object_get(parser.file->root, "architecture");
    const RulesFile *file = rules_files_find(&loader->architectures, read_text(&parser, name));
    if (!file)
        parser_refuse(&parser, name, "there is no architecture \"%s\"; there are:%s", object_text(name),
                      rules_files_names(loader->arena, &loader->architectures));
    lineage_add(loader->arena, &loader->architectures, file, &files);
    return files;
}

static bool inherits(const RulesLoader *loader, const RulesFile *file, const RulesFile *base)
{
    RulesFiles lineage = {0};
    lineage_add(loader->arena, &loader->built_in, file, &lineage);
    return base->is_users || rules_files_find(&lineage, base->defines);
}

/* The settings describe a model of the `first` architecture, so they predict no shape of this one. */
static void add_further_architecture(RulesLoader *loader, Parser *parser, const RulesFile *named_by,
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
static Family *read_lineage(const FamilyFiles *files)
{
    RulesLoader *loader = files->loader;
    Arena *arena = loader->arena;
    const RulesFile *file = files->file;
    const RulesFiles *lineage = &files->lineage;
    const RulesFiles *architecture = &files->architecture;
    Family *family = NEW(arena, Family);
    Parser parser = loader_parser(loader, family, file);
    family->name = file->defines;
    family->framework = framework_of(loader, lineage);
    family->detect = read_expr(&parser, object_get(file->root, "detect"));
    const RulesFile *named_by = last_with(lineage, "architecture");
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
        if (parser.file != file && parser.file->defines)
            PUSH(arena, family->lineage, parser.file->defines);
    }
    family_note_users_facts(arena, family, lineage, architecture);
    return family;
}

/* ---- Its variants ---- */

static void add_variant(Family *family, const FamilyFiles *files, const char *architecture,
                        const Object *type)
{
    Arena *arena = files->loader->arena;
    PUSH(arena, family->variants,
         (Variant){architecture, object_text(type), arena_copy(arena, files, sizeof *files)});
}

/* One for each architecture that is or extends the family's, and has a section for its framework. Returns
 * their model types, or NULL if it can have none. */
static Object *add_variants(Family *family, const FamilyFiles *own)
{
    RulesLoader *loader = own->loader;
    FamilyFiles files = *own;
    files.family = family;
    if (!family->framework.has_model_types)
        add_variant(family, &files, family->architecture.name, NULL);
    if (!family->framework.name || !family->layout || !family->architecture.name)
        return NULL;
    files.family = NULL;
    files.model_types = object_container(loader->arena, OBJECT_LIST);
    FOR_EACH(architecture, loader->architectures) {
        const Object *section = object_get((*architecture)->root, family->framework.name);
        if (!section || object_get((*architecture)->root, "abstract"))
            continue;
        files.architecture = (RulesFiles){0};
        lineage_add(loader->arena, &loader->architectures, *architecture, &files.architecture);
        if (!rules_files_find(&files.architecture, family->architecture.name))
            continue;
        Object *type = object_get(section, "model_type");
        if (type)
            object_append(loader->arena, files.model_types, type);
        add_variant(family, &files, (*architecture)->defines, type);
    }
    return files.model_types;
}

size_t variant_distance(const Variant *variant)
{
    return architecture_distance(&variant->files->architecture);
}

const Family *variant_family(const Variant *variant)
{
    return family_read(variant->files);
}

/* ---- Reading on first use ---- */

FamilyFiles *family_files(RulesLoader *loader, const RulesFile *file, const RulesFile *base,
                          const RulesFile *additions)
{
    Arena *arena = loader->arena;
    FamilyFiles *files = NEW(arena, FamilyFiles);
    *files = (FamilyFiles){.loader = loader, .file = file};
    if (base)
        lineage_add(arena, &loader->built_in, base, &files->lineage);
    lineage_add(arena, &loader->built_in, file, &files->lineage);
    if (additions)
        PUSH(arena, files->lineage, additions);
    files->architecture = architecture_of(loader, last_with(&files->lineage, "architecture"));

    Family *outline = NEW(arena, Family);
    outline->name = file->defines;
    for (size_t i = files->lineage.count; i-- > 0;) {
        Parser parser = loader_parser(loader, outline, files->lineage.items[i]);
        read_outline(&parser);
    }
    files->outline = outline;
    return files;
}

static void read_files(void *argument)
{
    FamilyFiles *files = argument;
    Family *family = read_lineage(files);
    family->layout = files->outline->layout;
    family->shards = files->outline->shards;
    family->weights = files->outline->weights;
    Object *model_types = files->model_types ? files->model_types : add_variants(family, files);
    Parser parser = loader_parser(files->loader, family, files->file);
    if (model_types)
        define_fact(&parser, "$model_types", expr_constant(parser.arena, model_types));
    files->family = family;
}

const Family *family_read(FamilyFiles *files)
{
    Error error;
    pthread_mutex_lock(&files->loader->lock);
    bool is_read = files->family || attempt(read_files, files, &error);
    pthread_mutex_unlock(&files->loader->lock);
    if (!is_read)
        refuse_with(&error);
    return files->family;
}

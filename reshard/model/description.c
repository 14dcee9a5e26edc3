#include "reshard/model/description.h"

#include "reshard/base/pattern.h"
#include "reshard/model/supplied.h"
#include "reshard/store/neighbour.h"

bool name_map_fits(const Family *family, const Model *model)
{
    size_t named = 0;
    bool has_embedding = false;
    FOR_EACH(param, model->params)
        FOR_EACH(rule, family->names)
            if (rule->name && rule->holds.count && pattern_match(rule->name, (*param)->name, NULL)) {
                const CanonicalRule *held =
                    canonical_named(&family->architecture.tensors, rule->holds.items[0]);
                has_embedding |= held && held->cut.is_vocab;
                named++;
                break;
            }
    return has_embedding && 2 * named >= model->params.count;
}

bool model_has_own_names(const Model *model)
{
    const Family *family = model->family;
    if (family_is_hugging_face(family))
        return !family_has_name_map(family);
    bool takes_any =
        family_has_layout(family, "ranks") && (!family->detect || family->detect->kind == EXPR_CONSTANT);
    return takes_any && !name_map_fits(family, model);
}

static const char *tokenizer_patterns[] = {
    "(tokenizer|vocab|entity_vocab|merges|special_tokens_map|added_tokens|chat_template|tekken|normalizer)*."
    "*",
    "*.(model|spm|tiktoken|codes)",
    "dict.txt",
};

const Strings tokenizer_files = {tokenizer_patterns, COUNT_OF(tokenizer_patterns),
                                 COUNT_OF(tokenizer_patterns)};

static bool is_of_tokenizer(const char *name)
{
    return pattern_match_any(&tokenizer_files, name, NULL);
}

static bool is_companion(const Description *description, const char *name)
{
    if (pattern_match("*.py", name, NULL))
        return object_get(description->config->content, "auto_map")
                   ? strcmp(name, "zero_to_fp32.py") != 0
                   : pattern_match("(tokenization|*processing)_*", name, NULL);
    return is_of_tokenizer(name) || pattern_match("(generation|*processor)_config.json", name, NULL);
}

/* Trainer's ZeRO and FSDP files are in a subfolder of its checkpoint. */
static bool belongs_to_parent(Folder *folder)
{
    return !folder->site->file && (pattern_match("pytorch_model_fsdp_{n}", path_base(folder->path), NULL) ||
                                   folder_neighbour(folder, "../latest")->exists);
}

/* Other programs have files of that name too, but none with a model_type. verl has a subfolder for it. */
static const char *own_config(Folder *folder)
{
    /* By another spelling, since config= may stand in for "config.json". */
    const char *places[] = {folder->site->options->source.config ? "./config.json" : "config.json",
                            folder->site->file ? NULL : "huggingface/config.json",
                            belongs_to_parent(folder) ? "../config.json" : NULL};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (places[i] && object_text(object_get(folder_neighbour(folder, places[i])->content, "model_type")))
            return places[i];
    return NULL;
}

const Neighbour *description_config(Folder *folder)
{
    const char *path = folder->site->options->source.config ? supplied_path(folder) : own_config(folder);
    return path ? map_get(&folder->neighbours, path) : NULL;
}

const Map *config_alone(Arena *arena, const Neighbour *config)
{
    Map *files = NEW(arena, Map);
    map_set(arena, files, "config.json", (void *)config);
    return files;
}

bool description_is_unknown(Folder *folder)
{
    const Neighbour *config = description_config(folder);
    Evidence evidence = {.neighbours = config_alone(folder->arena, config)};
    return config && !catalog_for_config(folder->arena, folder->site->catalog, &evidence);
}

static void open_companions(Folder *folder, const char *config, Description *description)
{
    Arena *arena = folder->arena;
    const char *home = path_parent(arena, config);
    Resolved resolved;
    if (!site_resolve(arena, folder->site, folder->path, home, &resolved))
        refuse_errno("cannot open the folder of %s", config);
    Site *whole = arena_copy(arena, folder->site, sizeof *whole);
    whole->descriptor = whole->file = NULL;
    Folder *listing = folder_list(arena, whole, resolved.path, home);
    PUSH(arena, folder->listings, listing);
    FOR_EACH(name, listing->names) {
        if (name->kind != NAME_FILE || *name->name == '.' || !is_companion(description, name->name))
            continue;
        const char *path = path_join(arena, home, name->name);
        const Neighbour *file = neighbour_open(folder, path, NEIGHBOUR_BYTES);
        if (file->problem && !file->source)
            refuse("%s", file->problem);
        if (file->source)
            PUSH(arena, description->companions, path);
        description->has_tokenizer |= is_of_tokenizer(name->name);
    }
}

static bool has_companion(const Description *description, const char *pattern)
{
    FOR_EACH(path, description->companions)
        if (pattern_match(pattern, path_base(*path), NULL))
            return true;
    return false;
}

/* The files of two tokenizers must not mix. But a chat template, say, is no tokenizer without a vocabulary.
 */
static void add_missing_companions(Folder *folder, const char *config, Description *description)
{
    bool has_vocabulary = has_companion(description, "(tokenizer|tekken|vocab).(json|txt)") ||
                          has_companion(description, "*.(model|spm|tiktoken)");
    Strings present = {0};
    FOR_EACH(path, description->companions)
        PUSH(folder->arena, present, path_base(*path));
    Description found = {.config = description->config};
    open_companions(folder, config, &found);
    FOR_EACH(path, found.companions) {
        const char *name = path_base(*path);
        if (!strings_contain(&present, name) && !(has_vocabulary && is_of_tokenizer(name)))
            PUSH(folder->arena, description->companions, *path);
    }
    description->has_tokenizer |= found.has_tokenizer;
}

/* Starts with the files beside the config.json at `path`, if config= names their folder. */
static Description *description_new(Folder *folder, const char *path, bool is_own)
{
    const char *option = folder->site->options->source.config;
    Description *description = NEW(folder->arena, Description);
    *description = (Description){map_get(&folder->neighbours, path), .is_own = is_own};
    if (option && strcmp(path, option) != 0)
        open_companions(folder, path, description);
    return description;
}

const Description *description_read(Folder *folder)
{
    const char *own = own_config(folder);
    const char *path = folder->site->options->source.config ? supplied_path(folder) : own;
    if (!path)
        return NULL;
    Description *description = description_new(folder, path, own && !folder->site->file);
    if (own)
        add_missing_companions(folder, own, description);
    else if (!folder->site->file)
        add_missing_companions(folder, belongs_to_parent(folder) ? "../config.json" : "config.json",
                               description);
    return description;
}

Description *description_read_adapted(Folder *folder, const char *adapter_config, const char *base_config)
{
    const char *path = folder->site->options->source.config ? supplied_path(folder) : base_config;
    Description *description = description_new(folder, path, true);
    add_missing_companions(folder, adapter_config, description);
    add_missing_companions(folder, base_config, description);
    return description;
}

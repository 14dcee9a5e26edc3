#include "reshard/layout/peft/base.h"

#include <limits.h>
#include <stdlib.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/hf/hf.h"
#include "reshard/layout/peft/peft.h"
#include "reshard/store/neighbour.h"

static const char CONFIG[] = "config.json";

/* ---- Where it is ---- */

/* As huggingface_hub chooses it. */
static const char *hub_cache(Arena *arena)
{
    static const char *const places[][2] = {{"HF_HUB_CACHE", ""},
                                            {"HUGGINGFACE_HUB_CACHE", ""},
                                            {"HF_HOME", "hub"},
                                            {"XDG_CACHE_HOME", "huggingface/hub"},
                                            {"HOME", ".cache/huggingface/hub"}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *value = getenv(places[i][0]);
        if (value && *value)
            return path_join(arena, value, places[i][1]);
    }
    return NULL;
}

/* NULL for a relative path, if the working folder is unknown. */
static const char *absolute(const Folder *folder, const char *path)
{
    const char *start = folder->site->started_in;
    return *path == '/' ? path : start ? path_join(folder->arena, start, path) : NULL;
}

/* models--OWNER--NAME/snapshots/COMMIT, where refs/ has the commit of each branch and tag. */
static const char *hub_snapshot(Folder *folder, const char *name, const char *revision)
{
    Arena *arena = folder->arena;
    const char *cache = hub_cache(arena);
    cache = cache ? absolute(folder, cache) : NULL;
    if (!cache)
        return NULL;
    const char *slash = strchr(name, '/');
    const char *repository =
        slash ? arena_printf(arena, "%s/models--%.*s--%s", cache, (int)(slash - name), name, slash + 1)
              : arena_printf(arena, "%s/models--%s", cache, name);
    Source *ref =
        neighbour_open(folder, arena_printf(arena, "%s/refs/%s", repository, revision), NEIGHBOUR_BYTES)
            ->source;
    bool is_ref = ref && source_stat(ref)->st_size <= NAME_MAX;
    const char *commit = is_ref ? recipe_load(arena, recipe_source(arena, ref)) : revision;
    return arena_printf(arena, "%s/snapshots/%.*s", repository, (int)strcspn(commit, "\n"), commit);
}

static bool holds_model(Folder *folder, const char *path)
{
    return path && folder_neighbour(folder, path_join(folder->arena, path, CONFIG))->exists;
}

static const char *locate(Folder *folder, const AdapterConfig *config)
{
    const char *option = folder->site->options->source.base;
    if (option && !holds_model(folder, option))
        refuse("base=%s is no folder with a %s; give the model that the adapter was trained on", option,
               CONFIG);
    if (option)
        return option;
    const char *name = object_text(object_get(config->content, "base_model_name_or_path"));
    if (!name || !*name)
        refuse("%s names no base model; give base=PATH", config->label);
    if (holds_model(folder, absolute(folder, name)))
        return absolute(folder, name);
    const char *revision = object_text(object_get(config->content, "revision"));
    revision = revision ? revision : "main";
    const char *snapshot = hub_snapshot(folder, name, revision);
    if (!holds_model(folder, snapshot))
        refuse("%s names the base %s, which is neither a model's folder nor in Hugging Face's cache at the "
               "revision %s; download it, or give base=PATH",
               config->label, name, revision);
    return snapshot;
}

/* ---- Its names ---- */

/* A name without the words that only say how transformers nests a model in a class, which varies with the
 * class and the release. */
static const char *core_name(Arena *arena, const BaseModel *base, const char *name)
{
    Buffer core = {0};
    while (*name) {
        const char *word = arena_copy(arena, name, strcspn(name, "."));
        name += strlen(word) + (name[strlen(word)] == '.');
        if (!pattern_match(base->names.nesting, word, NULL) && strcmp(word, base->model_type) != 0)
            buffer_printf(arena, &core, ".%s", word);
    }
    return core.count ? core.items : "";
}

/* A bias has the size of its layer's output. */
static bool is_transposed_layer(Arena *arena, const Model *model, const Param *param)
{
    Match match;
    const Shape *shape = &param->value.pieces[0]->shape;
    if (shape->axes != 2 || shape->size[0] == shape->size[1] ||
        !pattern_match("*.weight", param->name, &match))
        return false;
    const Param *bias = map_get(&model->by_name, pattern_fill(arena, "*.bias", &match));
    return bias && bias->value.pieces &&
           shape_equal(&bias->value.pieces[0]->shape, &(Shape){1, {shape->size[1]}});
}

static void index_tensors(Arena *arena, BaseModel *base)
{
    Arena *scratch = arena_child(arena);
    FOR_EACH(entry, base->model->params) {
        Param *param = *entry;
        if (!param->value.pieces || object_as_tensor(param->stored[0])->flags)
            refuse("%s of %s is not a plain tensor; save the base again with save_pretrained()", param->name,
                   param->files[0]);
        const char *core = core_name(scratch, base, param->name);
        Params *alike = map_get(&base->by_core_name, core);
        alike = alike ? alike : NEW(arena, Params);
        PUSH(arena, *alike, param);
        map_set(arena, &base->by_core_name, core, alike);
        base->has_transposed_layers |= is_transposed_layer(scratch, base->model, param);
    }
    arena_clear(scratch);
}

const Param *base_find(Arena *arena, const BaseModel *base, const char *name)
{
    const Param *same = map_get(&base->model->by_name, name);
    const Params *alike = same ? NULL : map_get(&base->by_core_name, core_name(arena, base, name));
    if (alike && alike->count > 1)
        refuse("the adapter's %s could be %s or %s of %s; load and save the base with the class that was "
               "trained, and give that as base=",
               name, alike->items[0]->name, alike->items[1]->name, base->path);
    return alike ? alike->items[0] : same;
}

/* ---- Reading ---- */

/* `config` gets the content that describes the tensors as they are returned. */
static const Model *read_tensors(Folder *folder, const BaseModel *base, Neighbour *config)
{
    Arena *arena = folder->arena;
    Resolved home;
    if (!site_resolve(arena, folder->site, folder->path, arena_printf(arena, "%s/.", base->path), &home))
        refuse_errno("cannot open the base %s", base->path);
    Site *whole = arena_copy(arena, folder->site, sizeof *whole);
    whole->descriptor = whole->file = NULL;
    Folder *listing = folder_list(arena, whole, home.path, base->path);
    if (folder_name(listing, ADAPTER_CONFIG) && strcmp(listing->path, folder->path) != 0)
        refuse("the base %s has an adapter of its own (%s); export that with lora=merge, and give the result "
               "as base=",
               base->path, ADAPTER_CONFIG);
    Checkpoint *checkpoint = checkpoint_add(listing, &hf_reader, NULL);
    hf_read_weights(checkpoint);
    hf_dequantize(checkpoint, folder->needs.float_type);
    if (checkpoint->model.is_dequantized)
        config->content = folder_neighbour(listing, CONFIG)->content;
    folder_adopt(folder, listing, &home);
    return &checkpoint->model;
}

static ModuleNames module_names(const Folder *folder)
{
    Facts facts = {.arena = folder->arena,
                   .definitions = &folder->site->catalog->any->facts,
                   .evidence = &(Evidence){0}};
    return (ModuleNames){object_text(facts_get(&facts, "$nesting_words")),
                         object_text(facts_get(&facts, "$head_names")),
                         object_text(facts_get(&facts, "$embedding_names")),
                         object_text(facts_get(&facts, "$usual_embedding_names")),
                         object_text(facts_get(&facts, "$usual_head_name")),
                         object_text(facts_get(&facts, "$typed_embedding_names")),
                         object_text(facts_get(&facts, "$nested_embedding_name")),
                         object_text(facts_get(&facts, "$nested_head_name")),
                         object_text(facts_get(&facts, "$peft_tying_words")),
                         object_text(facts_get(&facts, "$conv1d_names"))};
}

BaseModel base_read(Folder *folder, const AdapterConfig *config)
{
    BaseModel base = {.names = module_names(folder), .path = locate(folder, config)};
    base.config_path = path_join(folder->arena, base.path, CONFIG);
    Neighbour *file = neighbour_open(folder, base.config_path, NEIGHBOUR_JSON);
    neighbour_check(file);
    base.model_type = object_text(object_get(file->content, "model_type"));
    if (!base.model_type)
        refuse("%s has no model_type; restore that file", base.config_path);
    base.model = read_tensors(folder, &base, file);
    if (!object_is_none(object_get(file->content, "quantization_config")))
        refuse("%s has a quantization_config of a kind that ckptfs cannot undo, and lora=merge adds only "
               "into floats; give the unquantized model as base=",
               base.config_path);
    index_tensors(folder->arena, &base);
    return base;
}

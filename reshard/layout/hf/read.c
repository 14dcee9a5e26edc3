#include "reshard/layout/hf/hf.h"
#include "reshard/store/lookahead.h"

#include "reshard/base/pattern.h"
#include "reshard/format/safetensors.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/model/supplied.h"
#include "reshard/store/names.h"

static const char CONFIG[] = "config.json";

/* In the order in which transformers looks for them. */
static const char *const entry_files[] = {"model.safetensors", "model.safetensors.index.json",
                                          "pytorch_model.bin", "pytorch_model.bin.index.json"};

/* ---- Finding ---- */

static const char *entry_file(const Folder *folder)
{
    for (size_t i = 0; i < COUNT_OF(entry_files); i++)
        if (folder_name(folder, entry_files[i]))
            return entry_files[i];
    return NULL;
}

/* Its families are detected by config.json alone. */
static bool is_known_architecture(Folder *folder)
{
    const Catalog *catalog = folder->site->catalog;
    supplied_stand_in(folder);
    if (!folder_neighbour(folder, CONFIG)->content)
        return false;
    Evidence evidence = {.neighbours = &folder->neighbours};
    Families candidates = catalog_candidates(folder->arena, catalog, hf_reader.layout, NULL);
    FOR_EACH(family, candidates) {
        Facts facts = {.arena = folder->arena, .definitions = &(*family)->facts, .evidence = &evidence};
        if (catalog->chosen || value_is_true(facts_evaluate(&facts, (*family)->detect)))
            return true;
    }
    return false;
}

static void read_for_trial(void *folder)
{
    Checkpoint *checkpoint = checkpoint_add(folder, &hf_reader, NULL);
    hf_read_weights(checkpoint);
    hf_dequantize(checkpoint, NULL);
    if (object_get(folder_neighbour(folder, CONFIG)->content, "quantization_config"))
        refuse("it stays quantized");
}

/* Below the root, a model that no view could cast, being damaged or in another quantized format, is left as
 * it is. */
static bool takes_unknown(Folder *folder)
{
    const Object *config = folder_neighbour(folder, CONFIG)->content;
    if (!folder->needs.any_model || !object_get(config, "model_type"))
        return false;
    if (!*folder->relative)
        return true;
    Arena *scratch = arena_child(folder->arena);
    Error error;
    bool is_castable = attempt_nested(
        read_for_trial, folder_list(scratch, folder->site, folder->path, folder->relative), &error);
    arena_clear(scratch);
    return is_castable;
}

/* Whole tensors are right at any size, so a model that lies beside a training run's tracker is left to pass
 * through as plain files. So is an unknown one, unless the view needs it. */
static void find_hf(Folder *folder)
{
    bool is_tracked = false;
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        is_tracked |= folder_name(folder, tracker_names[tracker]) != NULL;
    if (!entry_file(folder) || is_tracked)
        return;
    if (is_known_architecture(folder))
        checkpoint_add(folder, &hf_reader, NULL);
    else if (takes_unknown(folder))
        checkpoint_nominate_any(checkpoint_add(folder, &hf_reader, NULL));
}

static void refuse_passed_over(const Folder *folder)
{
    if (!entry_file(folder)) {
        FOR_EACH(name, folder->names)
            if (pattern_match("(pytorch_|)model-{part}-of-{parts}.(safetensors|bin)", name->name, NULL))
                refuse("%s%s has no index beside it; finish the download or the save", folder->label,
                       name->name);
        return;
    }
    const Neighbour *config = map_get(&folder->neighbours, CONFIG);
    neighbour_check(config);
    if (!config || !config->content)
        refuse("%s%s has no %s beside it; restore that file", folder->label, entry_file(folder), CONFIG);
    refuse("%s%s has no model_type; restore that file, or name a family with family=", folder->label, CONFIG);
}

/* ---- Reading ---- */

ShardSet *hf_open_file(Checkpoint *checkpoint, const char *file)
{
    Arena *arena = checkpoint->folder->arena;
    if (!pattern_match("*.safetensors", file, NULL))
        return checkpoint_open(checkpoint, &file, 1);
    lookahead_headers(checkpoint->folder, &file, 1);
    Source *source = folder_open_source(checkpoint->folder, file);
    const char *name = source_name(source);
    ShardSet *set = shard_set_of(arena, safetensors_read(arena, recipe_source(arena, source), name), name);
    set->shards[0].file = file;
    set->shards[0].source = source;
    PUSH(arena, checkpoint->model.templates.sets, set);
    return set;
}

static const Object *read_weights(Checkpoint *checkpoint, const char *file)
{
    ShardSet *set = hf_open_file(checkpoint, file);
    model_add_weights(checkpoint->folder->arena, &checkpoint->model, set, NULL, "");
    return set->shards[0].graph.root;
}

static void read_indexed(Checkpoint *checkpoint, const char *index)
{
    Folder *folder = checkpoint->folder;
    const Neighbour *parsed = folder_neighbour(folder, index);
    neighbour_check(parsed);
    const Object *weight_map = object_get(parsed->content, "weight_map");
    if (!object_is_mapping(weight_map) || !weight_map->members.count)
        refuse("%s%s has no weight_map; restore that file", folder->label, index);
    folder_claim(folder, index);

    Map opened = {0};
    FOR_EACH(member, weight_map->members) {
        const char *file = object_text(member->value);
        if (!file || strchr(file, '/'))
            refuse("%s%s does not name a file beside it for %s; restore the index", folder->label, index,
                   object_text(member->key));
        if (!map_get(&opened, file))
            map_set(folder->arena, &opened, file, (void *)read_weights(checkpoint, file));
        if (!object_find(map_get(&opened, file), member->key))
            refuse("%s%s puts %s in %s, which does not hold it; these files do not belong together",
                   folder->label, index, object_text(member->key), file);
    }
}

static const RankTemplates *make_rank_templates(Arena *arena, const Checkpoint *checkpoint)
{
    Object *root = object_container(arena, OBJECT_DICT);
    object_set(arena, root, "module", object_ordered_dict(arena));
    ShardSet *set = shard_set_of(arena, root, checkpoint->folder->label);
    set->params = checkpoint->model.params;
    RankTemplates *templates = rank_templates_new(arena, set, "module");
    templates->adds_sizes = true;
    return templates;
}

void hf_read_weights(Checkpoint *checkpoint)
{
    const char *file = entry_file(checkpoint->folder);
    if (!file)
        refuse("%s has no model.safetensors, pytorch_model.bin or index of either; finish the download or "
               "the save",
               checkpoint->folder->label);
    if (pattern_match("*.json", file, NULL))
        read_indexed(checkpoint, file);
    else
        read_weights(checkpoint, file);
}

static void read_hf(Checkpoint *checkpoint)
{
    const Needs *needs = &checkpoint->folder->needs;
    hf_read_weights(checkpoint);
    if (needs->floats)
        hf_dequantize(checkpoint, needs->float_type);
    checkpoint_identify(checkpoint);
    checkpoint_join(checkpoint);
    checkpoint->model.templates.ranks = make_rank_templates(checkpoint->folder->arena, checkpoint);
}

static const char *default_writer(const Model *model, const View *view)
{
    (void)model;
    return view->mp > (view_has_codec_for(view, CODEC_FOR_HF) ? 1 : 0) ? ranks_writer.name : hf_writer.name;
}

const Reader hf_reader = {"hf",
                          find_hf,
                          read_hf,
                          .default_writer = default_writer,
                          .loads_at = LOADS_AT_ANY_SIZE,
                          .omits_tied = true,
                          .refuse_passed_over = refuse_passed_over};

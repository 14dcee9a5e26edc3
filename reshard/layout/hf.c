#include "reshard/layout/hf.h"

#include "reshard/family/pattern.h"
#include "reshard/format/safetensors.h"
#include "reshard/layout/layout.h"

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
    if (!folder_neighbour(folder, CONFIG)->content)
        return false;
    Evidence evidence = {.neighbours = &folder->neighbours};
    FOR_EACH(family, catalog->families) {
        Facts facts = {.arena = folder->arena, .definitions = &(*family)->facts, .evidence = &evidence};
        if (catalog_considers(catalog, *family, hf_layout.name) &&
            (catalog->chosen || value_is_true(facts_evaluate(&facts, (*family)->detect))))
            return true;
    }
    return false;
}

/* Whole tensors are right at any size, so a model that is unknown, or that lies beside a training run's
 * tracker, is left to pass through as plain files. */
static void find_hf(Folder *folder)
{
    bool is_tracked =
        folder_name(folder, "latest") || folder_name(folder, "latest_checkpointed_iteration.txt");
    if (entry_file(folder) && !is_tracked && is_known_architecture(folder))
        checkpoint_add(folder, &hf_layout, NULL);
}

void hf_refuse_passed_over(Arena *arena, const Folder *folder)
{
    if (!entry_file(folder)) {
        FOR_EACH(name, folder->names)
            if (pattern_match("(pytorch_|)model-{part}-of-{parts}.(safetensors|bin)", name->name, NULL))
                refuse("%s%s has no index beside it; finish the download or the save", folder->label,
                       name->name);
        return;
    }
    const Neighbour *config = map_get(&folder->neighbours, CONFIG);
    if (config && config->problem)
        refuse("%s", config->problem);
    if (!config || !config->content)
        refuse("%s%s has no %s beside it; restore that file", folder->label, entry_file(folder), CONFIG);
    refuse("%s is a Hugging Face model of the type %s, which ckptfs does not know; name a family of the same "
           "shape with family=, or describe it in rules=FILE",
           folder->label, value_text(arena, object_get(config->content, "model_type")));
}

/* ---- Reading ---- */

static const Object *read_weights(Checkpoint *checkpoint, const char *file)
{
    Arena *arena = checkpoint->folder->arena;
    ShardSet *set;
    if (pattern_match("*.safetensors", file, NULL)) {
        Source *source = folder_open_source(checkpoint->folder, file);
        const char *name = source_name(source);
        set = shard_set_of(arena, safetensors_read(arena, recipe_source(arena, source), name), name);
        set->shards[0].file = file;
        set->shards[0].source = source;
        PUSH(arena, checkpoint->sets, set);
    } else {
        set = checkpoint_open(checkpoint, &file, 1);
    }
    model_gather(arena, &checkpoint->model, set, NULL, NULL);
    return set->shards[0].document.root;
}

static void read_indexed(Checkpoint *checkpoint, const char *index)
{
    Folder *folder = checkpoint->folder;
    const Neighbour *parsed = folder_neighbour(folder, index);
    if (parsed->problem)
        refuse("%s", parsed->problem);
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

static void read_hf(Checkpoint *checkpoint)
{
    const char *file = entry_file(checkpoint->folder);
    if (pattern_match("*.json", file, NULL))
        read_indexed(checkpoint, file);
    else
        read_weights(checkpoint, file);
    checkpoint_identify(checkpoint);
    checkpoint_lift(checkpoint);
}

const Layout hf_layout = {.name = "hf", .find = find_hf, .read = read_hf, .place = hf_place};

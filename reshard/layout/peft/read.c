#include "reshard/layout/hf/hf.h"
#include "reshard/layout/peft/peft.h"
#include "reshard/store/names.h"
#include "reshard/store/neighbour.h"

/* In the order in which PEFT looks for them. */
static const char *const weights_files[] = {"adapter_model.safetensors", "adapter_model.bin"};

static const char *weights_file(const Folder *folder)
{
    for (size_t i = 0; i < COUNT_OF(weights_files); i++)
        if (folder_name(folder, weights_files[i]))
            return weights_files[i];
    return NULL;
}

const Model *peft_read_beside(Folder *folder, const char *config_path)
{
    Arena *arena = folder->arena;
    int way = (int)(strlen(config_path) - strlen(ADAPTER_CONFIG));
    for (size_t i = 0; i < COUNT_OF(weights_files); i++) {
        const char *path = arena_printf(arena, "%.*s%s", way, config_path, weights_files[i]);
        if (!neighbour_open(folder, path, NEIGHBOUR_PRESENCE)->exists)
            continue;
        Checkpoint *saved = NEW(arena, Checkpoint);
        *saved = (Checkpoint){folder, &peft_reader,
                              .model = model_new(arena, folder->label, &folder->site->options->source)};
        ShardSet *set = hf_open_file(saved, path);
        /* Trainer writes an empty one if ZeRO-3 does not gather. */
        const Object *root = set->shards[0].graph.root;
        if (!object_is_mapping(root) || root->members.count)
            model_add_weights(arena, &saved->model, set, NULL, "");
        return &saved->model;
    }
    return NULL;
}

static bool has_adapter(const Folder *folder)
{
    return weights_file(folder) && folder_name(folder, ADAPTER_CONFIG);
}

static bool holds_other_weights(Folder *folder)
{
    FOR_EACH(name, folder->names) {
        const char *tracker = path_join(folder->arena, name->name, tracker_names[TRACKER_LATEST]);
        if (name->kind == NAME_FOLDER ? folder_neighbour(folder, tracker)->exists
                                      : !strcmp(name->name, "config.json"))
            return true;
    }
    return false;
}

/* Without lora=merge an adapter passes through as plain files, unless it is all that the source holds. Beside
 * a tracker it is read from ZeRO's files, since under ZeRO-3 Trainer may not have gathered it. */
static void find_adapter(Folder *folder)
{
    if (!has_adapter(folder) || folder_name(folder, tracker_names[TRACKER_LATEST]))
        return;
    if (folder->needs.merged_lora ||
        (folder->needs.any_model && !*folder->relative && !holds_other_weights(folder)))
        checkpoint_nominate_any(checkpoint_add(folder, &peft_reader, NULL));
}

static void refuse_passed_over(const Folder *folder)
{
    const char *weights = weights_file(folder);
    bool has_config = folder_name(folder, ADAPTER_CONFIG);
    if ((weights != NULL) != has_config)
        refuse("%s%s has no %s beside it, which lora=merge needs; restore that file", folder->label,
               weights ? weights : ADAPTER_CONFIG, weights ? ADAPTER_CONFIG : "adapter_model.safetensors");
    if (folder->needs.merged_lora)
        refuse("there is no PEFT adapter in %s; give lora=merge a folder with %s as its source", folder->path,
               ADAPTER_CONFIG);
}

static void read_adapter(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    if (folder->needs.master_weights)
        refuse("%s%s has no master weights; leave out weights=master", folder->label, weights_file(folder));
    ShardSet *set = hf_open_file(checkpoint, weights_file(folder));
    model_add_weights(folder->arena, &checkpoint->model, set, NULL, "");
    checkpoint_identify(checkpoint);
    checkpoint_join(checkpoint);
    /* Trainer's second copy of the adapter, under FSDP's FULL_STATE_DICT. */
    if (folder_name(folder, FSDP_WHOLE_FILE))
        folder_claim(folder, FSDP_WHOLE_FILE);
}

const Reader peft_reader = {"peft", find_adapter, read_adapter, .adapter = "a PEFT adapter",
                            .refuse_passed_over = refuse_passed_over};

#include "reshard/layout/file/file.h"

#include "reshard/base/pattern.h"
#include "reshard/layout/hf/hf.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/store/names.h"

static const char *name_in(const Folder *folder)
{
    return folder->site->file && !*folder->relative ? folder->site->file : FSDP_WHOLE_FILE;
}

static void find_file(Folder *folder)
{
    if (folder_name(folder, name_in(folder)) &&
        (folder->site->file || (folder->needs.any_model && !folder->needs.merged_lora &&
                                !folder_name(folder, "model.safetensors"))))
        checkpoint_nominate_any(checkpoint_add(folder, &file_reader, NULL));
}

/* Such a file has the names of a whole model, and only some of its tensors or rows. */
static void check_whole(const char *name)
{
    static const char *const shards[] = {"*rank_{rank}(.|_|-)*",  "*rank{rank}(.|-of-)*",
                                         "*{part}-of-{parts}.*",  "*model_(optim_rng|rng|states).pt",
                                         "consolidated.{rank}.*", "*-mp{ranks}.*",
                                         "tp_{rank}_{part}.pt"};
    for (size_t i = 0; i < COUNT_OF(shards); i++)
        if (pattern_match(shards[i], name, NULL))
            refuse("%s is one shard of a checkpoint; give the folder that holds all of them", name);
}

/* NULL if the file is the state dict itself. */
static const char *weights_key(const ShardSet *set)
{
    const char *found = NULL;
    const Object *root = set->shards[0].graph.root;
    if (!object_is_mapping(root))
        return NULL;
    FOR_EACH(member, root->members) {
        const char *key = object_text(member->key);
        if (!key || !object_is_mapping(member->value) || !pattern_match(WEIGHTS_KEYS, key, NULL))
            continue;
        if (found)
            refuse("%s has weights under both `%s` and `%s`; save the model's state_dict() alone",
                   set->names[0], found, key);
        found = key;
    }
    FOR_EACH(member, root->members)
        if (!found && !object_as_tensor(member->value) && !object_matches(member->key, "*_extra_state"))
            refuse("%s is no state dict, and has none under `state_dict`, `model` or `module`; save the "
                   "model's state_dict() alone",
                   set->names[0]);
    return found;
}

static void read_file(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const char *name = name_in(checkpoint->folder);
    check_whole(name);
    ShardSet *set = hf_open_file(checkpoint, name);
    const char *weights = weights_key(set);
    model_add_weights(arena, &checkpoint->model, set, weights, "");
    checkpoint_identify(checkpoint);
    checkpoint_join(checkpoint);
    RankTemplates *templates = rank_templates_new(arena, set, weights);
    templates->name = (Match){.name = name};
    checkpoint->model.templates.ranks = templates;
}

static const char *default_writer(const Model *model, const View *view)
{
    if (view->mp > 1)
        refuse("%s is one file, so it cannot express mp=%d; give as= too",
               model->templates.sets.items[0]->names[0], view->mp);
    return pattern_match("*.safetensors", model->templates.ranks->name.name, NULL) ? hf_writer.name
                                                                                   : ranks_writer.name;
}

const Reader file_reader = {"file", find_file, read_file, .default_writer = default_writer};

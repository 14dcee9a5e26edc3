/* Finding a tokenizer's files. They all come from one folder, so that two tokenizers never mix. */
#include "reshard/model/tokenizer.h"

#include "reshard/base/path.h"
#include "reshard/format/text/json.h"
#include "reshard/model/description.h"
#include "reshard/model/supplied.h"
#include "reshard/store/names.h"
#include "reshard/store/neighbour.h"

/* The first two may hold the vocabulary. */
static const char *const names[] = {
    "tokenizer.json",    "tokenizer.model",     "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja", "chat_template.json",    "generation_config.json",
};

/* Its content goes into the view's file, which must be as closed as it is. */
static void open_file(Checkpoint *checkpoint, const char *path)
{
    Folder *folder = checkpoint->folder;
    const Neighbour *file = neighbour_open(folder, path, NEIGHBOUR_BYTES);
    Resolved resolved;
    if (file->problem && !file->source)
        refuse("%s", file->problem);
    if (!file->source || !site_resolve(folder->arena, folder->site, folder->path, path, &resolved))
        return;
    folder_merge_access(folder, &resolved);
    PUSH(folder->arena, checkpoint->model.tokenizer, path);
}

/* Returns false, with none opened, unless one of them holds the vocabulary. */
static bool open_files(Checkpoint *checkpoint, const Strings *paths)
{
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (i == 2 && !checkpoint->model.tokenizer.count)
            return false;
        FOR_EACH(path, *paths)
            if (!strcmp(path_base(*path), names[i]))
                open_file(checkpoint, *path);
    }
    return true;
}

static bool open_home(Checkpoint *checkpoint, const char *home)
{
    Arena *arena = checkpoint->folder->arena;
    Strings paths = {0};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        PUSH(arena, paths, arena_printf(arena, "%s/%s", home, names[i]));
    return open_files(checkpoint, &paths);
}

static bool is_tag(Folder *folder)
{
    bool is_tracked = false;
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        is_tracked |=
            folder_neighbour(folder, arena_printf(folder->arena, "../%s", tracker_names[tracker]))->exists;
    return is_tracked || *folder->relative;
}

void tokenizer_open(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    const Description *description = checkpoint->model.description;
    /* These have been chosen from config=, the checkpoint, an adapter and its base. */
    if (description && open_files(checkpoint, &description->companions))
        return;
    const char *homes[] = {
        folder->site->options->source.config ? path_parent(folder->arena, supplied_path(folder)) : NULL,
        ".",
        "tokenizer",
        is_tag(folder) ? ".." : NULL,
    };
    for (size_t i = 0; i < COUNT_OF(homes); i++)
        if (homes[i] && open_home(checkpoint, homes[i]))
            return;
}

Source *tokenizer_file(const Model *model, const char *name)
{
    FOR_EACH(path, model->tokenizer)
        if (!strcmp(path_base(*path), name))
            return ((const Neighbour *)map_get(model->evidence.neighbours, *path))->source;
    return NULL;
}

const Object *tokenizer_json(Arena *arena, const Model *model, const char *name)
{
    Source *source = tokenizer_file(model, name);
    if (!source)
        return NULL;
    const Recipe *file = recipe_source(arena, source);
    return json_read(arena, recipe_load(arena, file), recipe_size(file), source_name(source));
}

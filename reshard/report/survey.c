#include "reshard/report/survey.h"

#include <errno.h>
#include <unistd.h>

#include "reshard/family/pattern.h"
#include "reshard/format/safetensors.h"
#include "reshard/layout/layout.h"
#include "reshard/tree/tree.h"

enum { DEEPEST_TAG = 8 };

const Site *survey_site(const Engine *engine)
{
    return &engine->site;
}

const char *survey_attempt(Arena *arena, void (*work)(void *), void *argument)
{
    Error error;
    if (attempt(work, argument, &error))
        return NULL;
    if (error.code == ENOMEM)
        refuse_with(&error);
    return arena_strdup(arena, error.message);
}

static Folder *list_tag(Arena *arena, const Site *site, const char *tag)
{
    Resolved resolved;
    if (!site_resolve(arena, site, site->root, tag, &resolved))
        refuse_errno("cannot open %s", path_join(arena, site->root, tag));
    return folder_list(arena, site, resolved.path, tag);
}

/* With no checkpoint to read, layouts_read() only looks for stray shards. */
static void look_for_shards(void *argument)
{
    Folder *folder = argument;
    layouts_find(folder);
    if (!folder->checkpoints.count)
        layouts_read(folder);
}

static void add_tags(Arena *arena, const Site *site, const char *relative, int depth, Strings *tags)
{
    Folder *folder = list_tag(arena, site, relative);
    if (survey_attempt(arena, look_for_shards, folder) || folder->checkpoints.count)
        PUSH(arena, *tags, relative);
    FOR_EACH(name, folder->names)
        if (depth < DEEPEST_TAG && name->kind == NAME_FOLDER && !name->claimed && name->name[0] != '.' &&
            !access(path_join(arena, folder->path, name->name), R_OK | X_OK))
            add_tags(arena, site, path_join(arena, relative, name->name), depth + 1, tags);
}

Strings survey_tags(Arena *arena, const Site *site)
{
    Strings tags = {0};
    add_tags(arena, site, "", 0, &tags);
    if (!tags.count)
        refuse("there is no checkpoint in %s; give a folder of shards or of tags, a JSON descriptor, or one "
               "file",
               site->root);
    return tags;
}

const char *survey_newest(Arena *arena, const Site *site)
{
    return tree_newest(arena, list_tag(arena, site, ""));
}

static void read_folder(void *argument)
{
    Folder *folder = argument;
    layouts_find(folder);
    layouts_read(folder);
    if (!folder->checkpoints.count)
        refuse("there is no checkpoint in %s; restore its shards, or mend the tracker", folder->path);
}

Survey survey_tag(Arena *arena, const Site *site, const char *tag, bool with_optimizer)
{
    Folder *folder = list_tag(arena, site, tag);
    folder->with_optimizer = with_optimizer;
    return (Survey){folder, survey_attempt(arena, read_folder, folder)};
}

Object *survey_file(Arena *arena, Source *source)
{
    const Recipe *file = recipe_source(arena, source);
    if (pattern_match("*.safetensors", source_name(source), NULL))
        return safetensors_read(arena, file, source_name(source));
    return torch_read(arena, file, source_name(source)).root;
}

bool survey_is_file(const char *path)
{
    struct stat status;
    return !stat(path, &status) && !S_ISDIR(status.st_mode) && !pattern_match("*.json", path, NULL);
}

#include "reshard/scan/yaml_folder.h"

#include "reshard/family/pattern.h"
#include "reshard/scan/access.h"

enum { MAX_YAML_SIZE = 16 << 20 };

static void merge_settings(Arena *arena, Object *content, YamlFile *file, const char *name)
{
    FOR_EACH(setting, file->yaml.settings) {
        char *key = arena_strdup(arena, setting->key);
        for (char *hyphen = key; (hyphen = strchr(hyphen, '-'));)
            *hyphen = '_';
        setting->key = key;
        const Object *earlier = object_get(content, key);
        if (earlier && !object_equal(earlier, setting->value))
            refuse("%s gives %s another value than it already has in that folder; keep the one that the job "
                   "ran with",
                   name, key);
        object_set(arena, content, key, setting->value);
    }
}

static YamlFile read_file(Folder *folder, Folder *listing, const char *path, Object *content)
{
    Arena *arena = folder->arena;
    Source *source = folder_open_source(listing, path_base(path));
    PUSH(arena, folder->sources, source);
    YamlFile file = {.path = path, .bytes = recipe_source(arena, source)};
    if (*path_base(path) == '.' || !pattern_match("*.(yml|yaml|json)", path, NULL))
        return file;
    if (recipe_size(file.bytes) > MAX_YAML_SIZE)
        refuse("%s is too large to be a configuration file", source_name(source));

    /* What it says ends up in the shards. */
    Resolved resolved;
    if (site_resolve(arena, folder->site, folder->path, path, &resolved))
        access_merge(&folder->access, &resolved);
    file.yaml =
        yaml_read(arena, recipe_load(arena, file.bytes), recipe_size(file.bytes), source_name(source));
    merge_settings(arena, content, &file, source_name(source));
    return file;
}

void yaml_folder_read(Folder *folder, const char *path)
{
    Arena *arena = folder->arena;
    if (map_get(&folder->neighbours, path))
        return;
    Neighbour *neighbour = NEW(arena, Neighbour);
    map_set(arena, &folder->neighbours, path, neighbour);
    Resolved resolved;
    if (!site_resolve(arena, folder->site, folder->path, path, &resolved)) {
        PUSH(arena, folder->absent, path);
        return;
    }
    if (!S_ISDIR(resolved.stat.st_mode) || folder->site->descriptor)
        return;

    Folder *listing =
        folder_list(arena, folder->site, resolved.path, path_join(arena, folder->relative, path));
    PUSH(arena, folder->listings, listing);
    YamlFolder *yaml = NEW(arena, YamlFolder);
    *neighbour = (Neighbour){.exists = true, .content = object_container(arena, OBJECT_DICT), .yaml = yaml};
    FOR_EACH(name, listing->names)
        if (name->kind == NAME_FILE)
            PUSH(arena, yaml->files,
                 read_file(folder, listing, path_join(arena, path, name->name), neighbour->content));
}

#include "reshard/store/yaml_folder.h"

#include "reshard/base/pattern.h"
#include "reshard/format/text/json.h"
#include "reshard/store/access.h"
#include "reshard/store/neighbour.h"

const char *yaml_setting_name(Arena *arena, const Object *key)
{
    char *name = arena_strdup(arena, object_text(key));
    for (char *hyphen = name; (hyphen = strchr(hyphen, '-'));)
        *hyphen = '_';
    return name;
}

/* Of two spellings in one file the later counts. Nothing records the order of the files. */
static void merge_settings(Arena *arena, Object *content, const Yaml *yaml)
{
    Object *settings = object_container(arena, OBJECT_DICT);
    FOR_EACH(member, yaml->root->members) {
        Object *value = member->value;
        if (object_is_sequence(value))
            value = object_string(arena, json_write_compact(arena, value));
        object_set(arena, settings, yaml_setting_name(arena, member->key), value);
    }
    FOR_EACH(setting, settings->members) {
        const Object *earlier = object_find(content, setting->key);
        if (earlier && !object_equal(earlier, setting->value))
            refuse("%s gives %s another value than it already has in that folder; keep the one that the job "
                   "ran with",
                   yaml->name, object_text(setting->key));
        object_put(arena, content, setting->key, setting->value);
    }
}

bool is_yaml_file(const char *name)
{
    return *name != '.' && pattern_match("*.(yml|yaml|json)", name, NULL);
}

/* A view's copy of the file has the owner and mode of this neighbour. */
static void enter_file(Folder *folder, const char *path, Source *source, const Resolved *resolved)
{
    Neighbour *neighbour = map_get(&folder->neighbours, path);
    if (!neighbour)
        map_set(folder->arena, &folder->neighbours, path, neighbour = NEW(folder->arena, Neighbour));
    neighbour->exists = true;
    neighbour->source = source;
    access_merge(&neighbour->access, resolved);
    folder_depend_on(folder, source, resolved);
}

/* Raised at once, since the scan may go on to refuse what the lost settings would have explained. */
static void doubt_empty(Folder *folder, const char *name)
{
    doubts_add(folder->arena, &folder->doubts,
               "%s is empty, so any settings that it held are lost; restore the file, or remove it", name);
    doubts_raise(&folder->doubts, folder->site->options->source.strict);
}

static YamlFile read_file(Folder *folder, Folder *listing, const char *path, Object *content)
{
    Arena *arena = folder->arena;
    Source *source = folder_open_source(listing, path_base(path));
    Resolved resolved;
    if (!site_resolve(arena, folder->site, folder->path, path, &resolved) ||
        resolved.stat.st_ino != source_stat(source)->st_ino)
        refuse("%s was replaced while it was being opened; try again", source_name(source));
    enter_file(folder, path, source, &resolved);
    YamlFile file = {.path = path, .bytes = recipe_source(arena, source)};
    if (!is_yaml_file(path_base(path)))
        return file;
    if (recipe_size(file.bytes) > MAX_CONFIG_SIZE)
        refuse("%s is too large to be a configuration file; the limit is %d MiB", source_name(source),
               MAX_CONFIG_SIZE >> 20);

    if (!recipe_size(file.bytes))
        doubt_empty(folder, source_name(source));
    folder_merge_access(folder, &resolved); /* what it says ends up in the shards */
    file.yaml =
        yaml_read(arena, recipe_load(arena, file.bytes), recipe_size(file.bytes), source_name(source));
    if (yaml_has_settings(&file.yaml))
        merge_settings(arena, content, &file.yaml);
    return file;
}

/* Returns whether there is such a folder. */
static bool read_folder(Folder *folder, const char *path, Neighbour *neighbour)
{
    Arena *arena = folder->arena;
    Resolved resolved;
    if (!folder_resolve(folder, path, &resolved) || !S_ISDIR(resolved.stat.st_mode) ||
        folder->site->descriptor)
        return false;

    Folder *listing =
        folder_list(arena, folder->site, resolved.path, path_join(arena, folder->relative, path));
    PUSH(arena, folder->listings, listing);
    YamlFolder *yaml = NEW(arena, YamlFolder);
    *neighbour = (Neighbour){.exists = true, .content = object_container(arena, OBJECT_DICT), .yaml = yaml};
    FOR_EACH(name, listing->names)
        if (name->kind == NAME_FILE)
            PUSH(arena, yaml->files,
                 read_file(folder, listing, path_join(arena, path, name->name), neighbour->content));
    return true;
}

void yaml_folder_read(Folder *folder, const char *path)
{
    Arena *arena = folder->arena;
    const char *name = path_is_above(path) ? path + strlen("../") : path;
    Neighbour *neighbour = map_get(&folder->neighbours, name);
    if (!neighbour) {
        map_set(arena, &folder->neighbours, name, neighbour = NEW(arena, Neighbour));
        if (!read_folder(folder, name, neighbour))
            read_folder(folder, arena_printf(arena, "../%s", name), neighbour);
    }
    map_set(arena, &folder->neighbours, path, neighbour);
}

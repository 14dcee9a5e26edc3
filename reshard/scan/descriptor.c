#include "reshard/scan/descriptor.h"

#include <errno.h>
#include <strings.h>

#include "reshard/family/pattern.h"
#include "reshard/format/json.h"

/* Larger JSON files are tokenizers and logs. */
enum { MAX_DESCRIPTOR_SIZE = 512 << 10 };

typedef struct {
    Arena *arena;
    const Folder *folder;
    const char *file;
    Object *json;
} Probe;

static void read_candidate(void *argument)
{
    Probe *probe = argument;
    Arena *arena = probe->arena;
    Resolved resolved;
    if (!site_resolve(arena, probe->folder->site, probe->folder->path, probe->file, &resolved) ||
        resolved.stat.st_size > MAX_DESCRIPTOR_SIZE)
        return;
    const Recipe *file = recipe_source(arena, source_open(arena, resolved.path, probe->file));
    const char *text = recipe_load(arena, file);
    if (strstr(text, "\"checkpoints\""))
        probe->json = json_read(arena, text, recipe_size(file), probe->file, NULL);
}

/* The file's content if it looks like a descriptor. One that cannot be read is just another file. */
static const Object *probe_file(Arena *arena, const Folder *folder, const char *file)
{
    Probe probe = {arena, folder, file, NULL};
    Error error;
    if (pattern_match("*.json", file, NULL) && !attempt(read_candidate, &probe, &error) &&
        error.code == ENOMEM)
        refuse_with(&error);
    return object_text(object_get(probe.json, "type")) && object_get(probe.json, "checkpoints") ? probe.json
                                                                                                : NULL;
}

/* DeepSpeed takes the paths as written, from the job's working folder. Checkpoints get moved, so they are
 * also tried from the descriptor, and then with their leading folders left off one by one. */
static const char *locate(Arena *arena, const Site *site, const char *home, const Object *json,
                          const char *listed)
{
    const char *base = object_text(object_get(json, "base_dir"));
    const char *written = path_join(arena, base ? base : "", listed);
    Strings tries = {0};
    PUSH(arena, tries, path_join(arena, home, written));
    if (site->descriptor && site->started_in)
        PUSH(arena, tries, path_join(arena, site->started_in, written));
    for (const char *slash = strchr(written, '/'); slash; slash = strchr(slash + 1, '/'))
        PUSH(arena, tries, path_join(arena, home, slash + strspn(slash, "/")));

    Resolved found;
    Resolved parent;
    FOR_EACH(path, tries)
        if (site_resolve(arena, site, home, *path, &found) &&
            site_resolve(arena, site, home, path_parent(arena, *path), &parent) &&
            (site->descriptor || path_within(home, parent.path)))
            return path_join(arena, parent.path, path_base(*path));
    return tries.items[0];
}

static const char *first_listed(const Object *json)
{
    return object_text(object_at(object_get(json, "checkpoints"), 0));
}

/* The folder of the first shard that a descriptor in `home` lists, or "". */
static const char *shards_folder(Arena *arena, const Site *site, const char *home, const Object *json)
{
    return first_listed(json) ? path_parent(arena, locate(arena, site, home, json, first_listed(json))) : "";
}

static void check_fields(Arena *arena, const Object *json, const char *name)
{
    const char *type = object_text(object_get(json, "type"));
    const Object *list = object_get(json, "checkpoints");
    if (!type || !list)
        refuse("%s is not a DeepSpeed descriptor, which has \"type\" and \"checkpoints\"; give the folder of "
               "the "
               "shards instead",
               name);
    if (strcasecmp(type, "Megatron") != 0)
        refuse("%s describes a checkpoint of type \"%s\", but only \"Megatron\" is known", name, type);
    if (!object_is_sequence(list) || !list->items.count || list->items.count > MAX_RANKS)
        refuse("%s: \"checkpoints\" must list the shards, one path a rank", name);

    const Object *size =
        object_get(json, "mp_size") ? object_get(json, "mp_size") : object_get(json, "tp_size");
    int64_t ranks;
    if (size && (!object_integer(size, &ranks) || ranks != (int64_t)list->items.count))
        refuse("%s lists %zu shards, but its mp_size is %s; list every rank, or mend the size", name,
               list->items.count, value_text(arena, size));
}

static const Descriptor *read_descriptor(Folder *folder, const char *home, const char *file)
{
    Arena *arena = folder->arena;
    const Neighbour *neighbour = folder_neighbour(folder, file);
    if (neighbour->problem)
        refuse("%s", neighbour->problem);
    check_fields(arena, neighbour->content, file);

    Descriptor *descriptor = NEW(arena, Descriptor);
    *descriptor = (Descriptor){.file = file, .json = neighbour->content};
    Map listed = {0};
    FOR_EACH(item, object_get(descriptor->json, "checkpoints")->items) {
        if (!object_text(*item))
            refuse("%s: \"checkpoints\" must list the shards, one path a rank", file);
        const char *path = locate(arena, folder->site, home, descriptor->json, object_text(*item));
        if (map_get(&listed, path))
            refuse("%s lists %s twice; each rank has its own shard", file, object_text(*item));
        map_set(arena, &listed, path, descriptor);
        PUSH(arena, descriptor->shards,
             path_within(folder->path, path) ? path_within(folder->path, path) : path);
    }
    return descriptor;
}

static const Descriptor *find_in(Folder *folder, const Folder *home, const char *prefix)
{
    Arena *scratch = arena_child(folder->arena);
    FOR_EACH(name, home->names) {
        const Object *json = name->kind == NAME_FILE ? probe_file(scratch, home, name->name) : NULL;
        bool lists_ours =
            json && !strcmp(shards_folder(scratch, folder->site, home->path, json), folder->path);
        arena_clear(scratch);
        if (lists_ours)
            return read_descriptor(folder, home->path,
                                   arena_printf(folder->arena, "%s%s", prefix, name->name));
    }
    return NULL;
}

const Descriptor *descriptor_find(Folder *folder)
{
    const Site *site = folder->site;
    if (site->descriptor)
        return read_descriptor(folder, folder->path, site->descriptor);

    bool has_shards = false;
    FOR_EACH(name, folder->names)
        has_shards |= pattern_match("*.(pt|pth|bin|ckpt)", name->name, NULL);
    const Descriptor *descriptor = has_shards ? find_in(folder, folder, "") : NULL;
    if (descriptor || !has_shards || !*folder->relative || !path_within(site->root, folder->path))
        return descriptor;

    Arena *scratch = arena_child(folder->arena);
    descriptor = find_in(folder, folder_list(scratch, site, path_parent(scratch, folder->path), ""), "../");
    arena_clear(scratch);
    return descriptor;
}

const char *descriptor_subfolder(Arena *arena, const Folder *folder, const char *name)
{
    const Object *json = probe_file(arena, folder, name);
    const char *below =
        json ? path_within(folder->path, shards_folder(arena, folder->site, folder->path, json)) : NULL;
    return below && folder_name(folder, below) ? below : NULL;
}

Object *descriptor_rewrite(Arena *arena, const Descriptor *descriptor, const Strings *shards, int mp)
{
    Object *json = object_clone(arena, descriptor->json, NULL);
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(path, *shards)
        object_append(arena, list, object_string(arena, *path));
    object_set(arena, json, "checkpoints", list);
    if (object_get(json, "base_dir"))
        object_set(arena, json, "base_dir", object_string(arena, path_parent(arena, shards->items[0])));
    const char *sizes[] = {"mp_size", "tp_size"};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (object_get(json, sizes[i]))
            object_set(arena, json, sizes[i], object_int(arena, mp));
    return json;
}

#include "reshard/descriptor/descriptor.h"

#include "reshard/descriptor/probe.h"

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

const char *descriptor_first_shard(Arena *arena, const Site *site, const char *home, const Object *json)
{
    return locate(arena, site, home, json, descriptor_first_listed(json));
}

static bool is_inference_type(const Object *json, const char *name)
{
    const char *type = object_text(object_get(json, "type"));
    if (!type || !object_get(json, "checkpoints"))
        refuse("%s is not a DeepSpeed descriptor, which has \"type\" and \"checkpoints\"; fix it, or give "
               "a folder of shards without it",
               name);
    bool is_inference = descriptor_has_type(json, "bloom") || descriptor_has_type(json, "ds_model");
    if (!is_inference && !descriptor_has_type(json, "Megatron"))
        refuse("%s describes a checkpoint of type \"%s\", but only \"Megatron\", \"bloom\" and \"ds_model\" "
               "are known",
               name, type);
    return is_inference;
}

typedef struct {
    const Folder *folder;
    const char *home;
    Descriptor *descriptor;
    Map listed;
} Lister;

static Strings read_paths(Lister *lister, const Object *list)
{
    const Folder *folder = lister->folder;
    Descriptor *descriptor = lister->descriptor;
    if (!object_is_sequence(list) || !list->items.count || list->items.count > MAX_RANKS)
        refuse("%s: \"checkpoints\" must list the shards, one path a rank", descriptor->file);
    Strings paths = {0};
    FOR_EACH(item, list->items) {
        if (!object_text(*item))
            refuse("%s: \"checkpoints\" must list the shards, one path a rank", descriptor->file);
        const char *path =
            locate(folder->arena, folder->site, lister->home, descriptor->json, object_text(*item));
        if (map_get(&lister->listed, path))
            refuse("%s lists %s twice; each rank has its own shard", descriptor->file, object_text(*item));
        map_set(folder->arena, &lister->listed, path, descriptor);
        PUSH(folder->arena, paths, path_within(folder->path, path) ? path_within(folder->path, path) : path);
    }
    return paths;
}

static void read_lists(Lister *lister)
{
    Descriptor *descriptor = lister->descriptor;
    const Object *list = object_get(descriptor->json, "checkpoints");
    const char *kind = object_text(object_get(descriptor->json, "parallelization"));
    if (descriptor->is_inference && object_is_mapping(list)) {
        descriptor->shards = read_paths(lister, object_get(list, "tp"));
        if (object_at(object_get(list, "non_tp"), 0))
            descriptor->whole = read_paths(lister, object_get(list, "non_tp"));
    } else if (descriptor->is_inference && (!kind || !strcmp(kind, "pp"))) {
        descriptor->whole = read_paths(lister, list);
    } else {
        descriptor->shards = read_paths(lister, list);
    }
}

static int count_ranks(Arena *arena, const Descriptor *descriptor)
{
    int64_t files = (int64_t)descriptor->shards.count;
    const char *key = object_get(descriptor->json, "mp_size") ? "mp_size" : "tp_size";
    const Object *size = object_get(descriptor->json, key);
    int64_t ranks = files;
    if (!files)
        return 1;
    if (size && !object_integer(size, &ranks))
        refuse("%s: \"%s\" must be a whole number, without quotes", descriptor->file, key);
    if (ranks <= 0 || (descriptor->is_inference ? files % ranks : files != ranks))
        refuse("%s lists %zu shards, but its %s is %s; list every rank, or fix the size", descriptor->file,
               descriptor->shards.count, key, value_text(arena, size));
    return (int)ranks;
}

static Descriptor *read_descriptor(Folder *folder, const char *home, const char *file)
{
    const Neighbour *neighbour = folder_neighbour(folder, file);
    neighbour_check(neighbour);
    Descriptor *descriptor = NEW(folder->arena, Descriptor);
    *descriptor = (Descriptor){.file = file,
                               .json = neighbour->content,
                               .is_inference = is_inference_type(neighbour->content, file)};
    read_lists(&(Lister){.folder = folder, .home = home, .descriptor = descriptor});
    descriptor->ranks = count_ranks(folder->arena, descriptor);
    return descriptor;
}

static bool same_paths(const Strings *a, const Strings *b)
{
    for (size_t i = 0; i < a->count && i < b->count; i++)
        if (strcmp(a->items[i], b->items[i]) != 0)
            return false;
    return a->count == b->count;
}

/* What two descriptors disagree on, or NULL. The type and the version decide the QKV order. */
static const char *disagreement(const Descriptor *a, const Descriptor *b)
{
    if (!descriptor_has_type(a->json, object_text(object_get(b->json, "type"))))
        return "type";
    const char *keys[] = {"version", "dtype"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (!object_equal(object_get(a->json, keys[i]), object_get(b->json, keys[i])))
            return keys[i];
    if (!same_paths(&a->shards, &b->shards) || !same_paths(&a->whole, &b->whole))
        return "list of files";
    return a->ranks == b->ranks ? NULL : "size";
}

void descriptor_add(Folder *folder, Descriptor **first, const char *home, const char *file)
{
    Descriptor *found = read_descriptor(folder, home, file);
    if (!*first) {
        *first = found;
        return;
    }
    const char *subject = disagreement(*first, found);
    if (subject)
        refuse(
            "%s and %s both describe %s, but differ in their %s; give the right one as the source, or move "
            "the other away",
            (*first)->file, found->file, folder->label, subject);
    PUSH(folder->arena, (*first)->duplicates, found);
}

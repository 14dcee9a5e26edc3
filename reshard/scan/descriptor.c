#include "reshard/scan/descriptor.h"

#include <errno.h>
#include <strings.h>
#include <unistd.h>

#include "reshard/family/pattern.h"
#include "reshard/format/json.h"

/* Larger JSON files are tokenizers and logs. */
enum { MAX_DESCRIPTOR_SIZE = 512 << 10 };

typedef struct {
    Arena *arena;
    const char *file;
    const char *text;
    size_t size;
    Object *json;
} Probe;

static void parse_candidate(void *argument)
{
    Probe *probe = argument;
    probe->json = json_read(probe->arena, probe->text, probe->size, probe->file, NULL);
}

/* To pass over a mistyped descriptor would lose its `version`, and with it the layout of QKV. */
static const Object *parse_if_descriptor(Probe *probe)
{
    Error error;
    if (!strstr(probe->text, "\"checkpoints\""))
        return NULL;
    if (attempt(parse_candidate, probe, &error)) {
        bool has_sign = object_text(object_get(probe->json, "type")) || object_get(probe->json, "mp_size");
        return has_sign && object_get(probe->json, "checkpoints") ? probe->json : NULL;
    }
    if (error.code == ENOMEM)
        refuse_with(&error);
    if (strstr(probe->text, "\"type\"") && strstr(probe->text, "\"version\""))
        refuse("%s; it looks like a DeepSpeed descriptor, so mend it or move it away", error.message);
    return NULL;
}

/* The file's content if it looks like a descriptor. One that is not ours to read is just another file; a
 * failing disk is refused. */
static const Object *probe_file(Arena *arena, const Folder *folder, const char *file)
{
    Resolved resolved;
    if (!pattern_match("*.json", file, NULL) ||
        !site_resolve(arena, folder->site, folder->path, file, &resolved) ||
        !S_ISREG(resolved.stat.st_mode) || resolved.stat.st_size > MAX_DESCRIPTOR_SIZE ||
        (access(resolved.path, R_OK) && errno == EACCES))
        return NULL;
    const Recipe *bytes = recipe_source(arena, source_open(arena, resolved.path, file));
    return parse_if_descriptor(&(Probe){arena, file, recipe_load(arena, bytes), recipe_size(bytes), NULL});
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
    const Object *list = object_get(json, "checkpoints");
    return object_text(object_at(object_is_mapping(list) ? object_get(list, "tp") : list, 0));
}

/* The folder of the first shard that a descriptor in `home` lists, or "". */
static const char *shards_folder(Arena *arena, const Site *site, const char *home, const Object *json)
{
    return first_listed(json) ? path_parent(arena, locate(arena, site, home, json, first_listed(json))) : "";
}

static bool is_inference_type(const Object *json, const char *name)
{
    const char *type = object_text(object_get(json, "type"));
    if (!type || !object_get(json, "checkpoints"))
        refuse("%s is not a DeepSpeed descriptor, which has \"type\" and \"checkpoints\"; mend it, or give "
               "a folder of shards without it",
               name);
    bool is_inference = !strcasecmp(type, "bloom") || !strcasecmp(type, "ds_model");
    if (!is_inference && strcasecmp(type, "Megatron") != 0)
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
        refuse("%s lists %zu shards, but its %s is %s; list every rank, or mend the size", descriptor->file,
               descriptor->shards.count, key, value_text(arena, size));
    return (int)ranks;
}

static Descriptor *read_descriptor(Folder *folder, const char *home, const char *file)
{
    const Neighbour *neighbour = folder_neighbour(folder, file);
    if (neighbour->problem)
        refuse("%s", neighbour->problem);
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

/* What two descriptors disagree on, or NULL. The type and the version decide the layout of QKV. */
static const char *disagreement(const Descriptor *a, const Descriptor *b)
{
    if (strcasecmp(object_text(object_get(a->json, "type")), object_text(object_get(b->json, "type"))) != 0)
        return "type";
    const char *keys[] = {"version", "dtype"};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (!object_equal(object_get(a->json, keys[i]), object_get(b->json, keys[i])))
            return keys[i];
    if (!same_paths(&a->shards, &b->shards) || !same_paths(&a->whole, &b->whole))
        return "list of files";
    return a->ranks == b->ranks ? NULL : "size";
}

static void add_descriptor(const Folder *folder, Descriptor **first, Descriptor *found)
{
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
    PUSH(folder->arena, (*first)->twins, found);
}

static void find_in(Folder *folder, const Folder *home, const char *prefix, Descriptor **first)
{
    Arena *scratch = arena_child(folder->arena);
    FOR_EACH(name, home->names) {
        const Object *json = name->kind == NAME_FILE ? probe_file(scratch, home, name->name) : NULL;
        if (json && !strcmp(shards_folder(scratch, folder->site, home->path, json), folder->path)) {
            const char *file = arena_printf(folder->arena, "%s%s", prefix, name->name);
            add_descriptor(folder, first, read_descriptor(folder, home->path, file));
        }
        arena_clear(scratch);
    }
}

const Descriptor *descriptor_find(Folder *folder)
{
    const Site *site = folder->site;
    if (site->descriptor)
        return read_descriptor(folder, folder->path, site->descriptor);

    bool has_shards = false;
    FOR_EACH(name, folder->names)
        has_shards |= pattern_match("*.(pt|pth|bin|ckpt)", name->name, NULL);
    if (!has_shards)
        return NULL;

    Descriptor *first = NULL;
    find_in(folder, folder, "", &first);
    if (*folder->relative && path_within(site->root, folder->path)) {
        Arena *scratch = arena_child(folder->arena);
        find_in(folder, folder_list(scratch, site, path_parent(scratch, folder->path), ""), "../", &first);
        arena_clear(scratch);
    }
    return first;
}

const char *descriptor_subfolder(Arena *arena, const Folder *folder, const char *name)
{
    const Object *json = probe_file(arena, folder, name);
    const char *below =
        json ? path_within(folder->path, shards_folder(arena, folder->site, folder->path, json)) : NULL;
    return below && folder_name(folder, below) ? below : NULL;
}

static Object *list_paths(Arena *arena, const Strings *paths, bool bare)
{
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(path, *paths)
        object_append(arena, list, object_string(arena, bare ? path_base(*path) : *path));
    return list;
}

Object *descriptor_rewrite(Arena *arena, const Descriptor *descriptor, const Strings *shards,
                           const Strings *whole, int mp)
{
    Object *json = object_clone(arena, descriptor->json, NULL);
    Object *lists = object_get(json, "checkpoints");
    const Strings *listed = shards->count ? shards : whole;
    bool has_base = object_get(json, "base_dir");
    if (has_base && listed->count)
        object_set(arena, json, "base_dir", object_string(arena, path_parent(arena, listed->items[0])));
    /* Only the loader of this form heeds `base_dir` everywhere. */
    if (object_is_mapping(lists)) {
        object_set(arena, lists, "tp", list_paths(arena, shards, has_base));
        if (whole->count)
            object_set(arena, lists, "non_tp", list_paths(arena, whole, has_base));
    } else {
        object_set(arena, json, "checkpoints", list_paths(arena, listed, false));
    }

    const char *sizes[] = {"mp_size", "tp_size"};
    for (size_t i = 0; shards->count && i < COUNT_OF(sizes); i++)
        if (object_get(json, sizes[i]))
            object_set(arena, json, sizes[i], object_int(arena, mp));
    return json;
}

static Strings absolute_paths(Arena *arena, const Object *json, const Object *list)
{
    const char *base = object_text(object_get(json, "base_dir"));
    Strings paths = {0};
    for (size_t i = 0; list && i < list->items.count; i++)
        PUSH(arena, paths, path_join(arena, base ? base : "", object_text(list->items.items[i])));
    return paths;
}

Object *descriptor_rewrite_twin(Arena *arena, const Descriptor *twin, const Object *rewritten, int mp)
{
    const Object *lists = object_get(rewritten, "checkpoints");
    const Object *cut = twin->shards.count ? lists : NULL;
    const Object *uncut = twin->whole.count ? lists : NULL;
    bool is_split = object_is_mapping(lists);
    Strings shards = absolute_paths(arena, rewritten, is_split ? object_get(lists, "tp") : cut);
    Strings whole = absolute_paths(arena, rewritten, is_split && uncut ? object_get(lists, "non_tp") : uncut);

    Object *json = descriptor_rewrite(arena, twin, &shards, &whole, mp);
    if (object_get(rewritten, "dtype"))
        object_set(arena, json, "dtype", object_get(rewritten, "dtype"));
    return json;
}

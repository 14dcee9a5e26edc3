#include "reshard/scan/folder.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "reshard/family/pattern.h"
#include "reshard/format/json.h"
#include "reshard/scan/access.h"

enum {
    MAX_CONFIG_SIZE = 16 << 20,
    SHARD_END = 16 << 10, /* at each end of a shard; enough for the pickle and the directory of a small one */
};

/* ---- Names ---- */

static const struct dirent *next_entry(DIR *stream)
{
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(stream);
        if (!entry || (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0))
            return entry;
    }
}

/* Summed over a listing, so that its order does not count. */
static uint64_t entry_hash(const struct dirent *entry)
{
    return hash_bytes(entry->d_name, strlen(entry->d_name)) * (2U * entry->d_type + 1);
}

static NameKind kind_of(Folder *folder, const struct dirent *entry)
{
    if (entry->d_type == DT_REG || entry->d_type == DT_DIR)
        return entry->d_type == DT_REG ? NAME_FILE : NAME_FOLDER;
    Resolved target;
    if (!site_resolve(folder->arena, folder->site, folder->path, entry->d_name, &target)) {
        PUSH(folder->arena, folder->absent, arena_strdup(folder->arena, entry->d_name));
        return NAME_UNUSABLE;
    }
    if (S_ISDIR(target.stat.st_mode) && !path_within(target.path, folder->path))
        return NAME_FOLDER;
    return S_ISREG(target.stat.st_mode) ? NAME_FILE : NAME_UNUSABLE;
}

static void close_stream(void *stream)
{
    closedir(stream);
}

static int compare_names(const void *a, const void *b)
{
    return strverscmp(((const Name *)a)->name, ((const Name *)b)->name);
}

static void read_names(Folder *folder)
{
    Arena *arena = folder->arena;
    Arena *scratch = arena_child(arena);
    DIR *stream = opendir(folder->path);
    if (!stream)
        refuse_errno("cannot list %s", folder->path);
    arena_defer(scratch, close_stream, stream);

    for (const struct dirent *entry; (entry = next_entry(stream));) {
        folder->listing += entry_hash(entry);
        if (!site_excludes(folder->site, path_join(scratch, folder->path, entry->d_name)))
            PUSH(arena, folder->names,
                 (Name){arena_strdup(arena, entry->d_name), kind_of(folder, entry), false});
    }
    if (errno)
        refuse_errno("cannot list %s", folder->path);
    arena_clear(scratch);
}

Folder *folder_list(Arena *arena, const Site *site, const char *path, const char *relative)
{
    Folder *folder = NEW(arena, Folder);
    *folder = (Folder){.arena = arena,
                       .site = site,
                       .path = arena_strdup(arena, path),
                       .relative = arena_strdup(arena, relative),
                       .label = arena_printf(arena, "%s/", *relative ? relative : path_base(path))};
    /* A descriptor may lie anywhere; what else lies there is no part of the source. */
    if (site->descriptor)
        PUSH(arena, folder->names, (Name){site->descriptor, NAME_FILE, false});
    else
        read_names(folder);
    if (folder->names.count)
        qsort(folder->names.items, folder->names.count, sizeof(Name), compare_names);
    FOR_EACH(name, folder->names)
        map_set(arena, &folder->by_name, name->name, name);
    return folder;
}

Name *folder_name(const Folder *folder, const char *name)
{
    return map_get(&folder->by_name, name);
}

void folder_claim(Folder *folder, const char *path)
{
    Name *name = map_find(&folder->by_name, path, strcspn(path, "/"));
    if (name)
        name->claimed = true;
}

/* ---- Files ---- */

static Source *open_resolved(Folder *folder, const char *path, const Resolved *resolved)
{
    Arena *arena = folder->arena;
    const char *name = path_join(arena, folder->relative, path);
    Source *source = source_open(arena, path_join(arena, folder->path, path), name);
    if (source_stat(source)->st_ino != resolved->stat.st_ino ||
        source_stat(source)->st_dev != resolved->stat.st_dev)
        refuse("%s was replaced while it was being opened; try again", name);
    PUSH(arena, folder->sources, source);
    return source;
}

Source *folder_open_source(Folder *folder, const char *path)
{
    Resolved resolved;
    if (!site_resolve(folder->arena, folder->site, folder->path, path, &resolved)) {
        const char *reason = errno != ENOENT             ? strerror(errno)
                             : folder_name(folder, path) ? "it is a link to a file that is not there"
                                                         : "it is missing";
        refuse("cannot read %s: %s; finish the download or the save, or restore the file",
               path_join(folder->arena, folder->relative, path), reason);
    }
    Source *source = open_resolved(folder, path, &resolved);
    access_merge(&folder->access, &resolved);
    folder_claim(folder, path);
    return source;
}

static void prefetch_ends(const Source *source)
{
    uint64_t size = (uint64_t)source_stat(source)->st_size;
    uint64_t end = size < SHARD_END ? size : SHARD_END;
    if (size == 0)
        return;
    source_prefetch(source, 0, end);
    source_prefetch(source, size - end, end);
}

/* All are opened before any is parsed, so that the waits for slow storage overlap. */
ShardSet *folder_open_shards(Folder *folder, const char *const *paths, int ranks)
{
    Arena *arena = folder->arena;
    ShardSet *set = NEW(arena, ShardSet);
    set->ranks = ranks;
    set->shards = NEW_ARRAY(arena, Shard, (size_t)ranks);
    set->names = NEW_ARRAY(arena, const char *, (size_t)ranks);
    for (int rank = 0; rank < ranks; rank++) {
        Source *source = folder_open_source(folder, paths[rank]);
        set->names[rank] = source_name(source);
        set->shards[rank] = (Shard){.file = paths[rank], .source = source};
        prefetch_ends(source);
    }
    for (int rank = 0; rank < ranks; rank++) {
        Shard *shard = &set->shards[rank];
        shard->document = torch_read(arena, recipe_source(arena, shard->source), set->names[rank]);
    }
    return set;
}

typedef struct {
    Arena *arena;
    const char *text;
    Neighbour *neighbour;
} Parse;

static void parse_json(void *argument)
{
    const Parse *parse = argument;
    const Source *source = parse->neighbour->source;
    parse->neighbour->content =
        json_read(parse->arena, parse->text, (size_t)source_stat(source)->st_size, source_name(source), NULL);
}

/* What is wrong with the file itself is kept for whoever asks for its content; a failing disk is refused. */
static void read_neighbour(Folder *folder, const char *path, const Resolved *resolved, Neighbour *neighbour)
{
    Arena *arena = folder->arena;
    const char *name = path_join(arena, folder->relative, path);
    if (access(resolved->path, R_OK) && errno == EACCES) {
        neighbour->problem = arena_printf(arena, "cannot read %s: %s", name, strerror(errno));
        return;
    }
    if (resolved->stat.st_size > MAX_CONFIG_SIZE) {
        neighbour->problem =
            arena_printf(arena, "%s is too large to be a configuration file; the limit is %d MiB", name,
                         MAX_CONFIG_SIZE >> 20);
        return;
    }
    neighbour->source = open_resolved(folder, path, resolved);
    access_merge(&neighbour->access, resolved);
    /* What it says may end up in the shards. */
    if (folder->access.st_mode)
        access_merge(&folder->access, resolved);

    Parse parse = {arena, recipe_load(arena, recipe_source(arena, neighbour->source)), neighbour};
    Error error;
    if (attempt(parse_json, &parse, &error))
        return;
    if (error.code == ENOMEM)
        refuse_with(&error);
    neighbour->problem = arena_strdup(arena, error.message);
}

const Neighbour *folder_neighbour(Folder *folder, const char *path)
{
    Neighbour *neighbour = map_get(&folder->neighbours, path);
    if (neighbour)
        return neighbour;
    neighbour = NEW(folder->arena, Neighbour);
    map_set(folder->arena, &folder->neighbours, path, neighbour);

    Resolved resolved;
    if (!site_resolve(folder->arena, folder->site, folder->path, path, &resolved)) {
        PUSH(folder->arena, folder->absent, path);
        return neighbour;
    }
    neighbour->exists = S_ISREG(resolved.stat.st_mode);
    /* Trackers change at every save, and only their presence matters here. */
    if (neighbour->exists && pattern_match("*.json", path, NULL))
        read_neighbour(folder, path, &resolved, neighbour);
    return neighbour;
}

/* ---- Change ---- */

static bool listing_is_current(const Folder *folder)
{
    DIR *stream = opendir(folder->path);
    if (!stream)
        return false;
    uint64_t listing = 0;
    for (const struct dirent *entry; (entry = next_entry(stream));)
        listing += entry_hash(entry);
    bool complete = errno == 0;
    closedir(stream);
    return complete && listing == folder->listing;
}

typedef struct {
    const Folder *folder;
    Arena *scratch;
} Probe;

static void refuse_if_present(void *argument)
{
    const Probe *probe = argument;
    const Folder *folder = probe->folder;
    Resolved resolved;
    FOR_EACH(path, folder->absent)
        if (site_resolve(probe->scratch, folder->site, folder->path, *path, &resolved))
            refuse("%s has appeared", *path);
}

static bool absences_are_current(const Folder *folder)
{
    Probe probe = {folder, arena_new()};
    Error error;
    bool current = probe.scratch && attempt(refuse_if_present, &probe, &error);
    arena_free(probe.scratch);
    return current;
}

bool folder_is_current(const Folder *folder)
{
    FOR_EACH(source, folder->sources)
        if (!source_is_current(*source))
            return false;
    FOR_EACH(listing, folder->listings)
        if (!listing_is_current(*listing))
            return false;
    return (folder->site->descriptor || listing_is_current(folder)) && absences_are_current(folder);
}

uint64_t source_generation(const Source *source)
{
    const struct stat *stat = source_stat(source);
    const int64_t version[] = {(int64_t)stat->st_dev, (int64_t)stat->st_ino, stat->st_size,
                               stat->st_mtim.tv_sec,  stat->st_mtim.tv_nsec, stat->st_ctim.tv_sec,
                               stat->st_ctim.tv_nsec};
    return hash_bytes(version, sizeof version);
}

uint64_t folder_generation(const Folder *folder)
{
    uint64_t state[] = {folder->absent.count, 0};
    FOR_EACH(source, folder->sources) {
        state[1] = source_generation(*source);
        state[0] = hash_bytes(state, sizeof state);
    }
    return state[0];
}

#include "reshard/store/folder.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>

#include "reshard/base/pattern.h"
#include "reshard/store/access.h"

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

bool folder_resolve(Folder *folder, const char *path, Resolved *resolved)
{
    bool exists = site_resolve(folder->arena, folder->site, folder->path, path, resolved);
    if (!exists)
        PUSH(folder->arena, folder->absent, arena_strdup(folder->arena, path));
    return exists;
}

static NameKind kind_of(Folder *folder, const struct dirent *entry)
{
    if (entry->d_type == DT_REG || entry->d_type == DT_DIR)
        return entry->d_type == DT_REG ? NAME_FILE : NAME_FOLDER;
    Resolved target;
    if (!folder_resolve(folder, entry->d_name, &target))
        return NAME_UNUSABLE;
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
    /* A descriptor or a single file may lie anywhere; what else lies there is no part of the source. */
    if (site_only_name(site, path))
        PUSH(arena, folder->names, (Name){site_only_name(site, path), NAME_FILE, false});
    else
        read_names(folder);
    if (folder->names.count)
        qsort(folder->names.items, folder->names.count, sizeof(Name), compare_names);
    FOR_EACH(name, folder->names)
        map_set(arena, &folder->by_name, name->name, name);
    return folder;
}

bool folder_is_trainers_run(const Folder *folder)
{
    FOR_EACH(name, folder->names)
        if (name->kind == NAME_FOLDER && pattern_match("checkpoint-{step}", name->name, NULL))
            return true;
    return false;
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

static uint64_t gate_access(const Resolved *gate)
{
    struct stat access = {0};
    access_merge(&access, gate);
    return access_hash(&access);
}

static void add_gate(Folder *folder, Gate gate)
{
    if (map_get(&folder->gate_paths, gate.path))
        return;
    map_set(folder->arena, &folder->gate_paths, gate.path, folder);
    PUSH(folder->arena, folder->gates, gate);
}

void folder_depend_on(Folder *folder, Source *source, const Resolved *resolved)
{
    PUSH(folder->arena, folder->sources, source);
    FOR_EACH(gate, resolved->gates)
        add_gate(folder, (Gate){gate->path, gate_access(gate)});
}

void folder_adopt(Folder *folder, const Folder *other, const Resolved *way)
{
    Arena *arena = folder->arena;
    bool is_same = !strcmp(folder->path, other->path);
    Map known = {0};
    FOR_EACH(source, folder->sources)
        map_set(arena, &known, source_name(*source), *source);
    FOR_EACH(source, other->sources) {
        const Source *own = is_same ? map_get(&known, source_name(*source)) : NULL;
        if (own && source_generation(own) != source_generation(*source))
            refuse("%s was replaced while it was being read; try again", source_name(own));
        if (!own)
            PUSH(arena, folder->sources, *source);
    }
    FOR_EACH(path, other->absent)
        PUSH(arena, folder->absent, path_join(arena, other->path, *path));
    FOR_EACH(listing, other->listings)
        PUSH(arena, folder->listings, *listing);
    PUSH(arena, folder->listings, other);
    FOR_EACH(gate, other->gates)
        add_gate(folder, *gate);
    FOR_EACH(gate, way->gates)
        add_gate(folder, (Gate){gate->path, gate_access(gate)});
    if (other->access.st_mode)
        folder_merge_access(folder, &(Resolved){NULL, other->access, .gates.items = way->gates.items,
                                                .gates.count = way->gates.count});
}

Source *folder_open_resolved(Folder *folder, const char *path, const Resolved *resolved)
{
    Arena *arena = folder->arena;
    const char *name = path_join(arena, folder->relative, path);
    Source **early = map_get(&folder->opened_early, path);
    Source *source = early && *early && source_is_current(*early)
                         ? *early
                         : source_open(arena, path_join(arena, folder->path, path), name);
    if (source_stat(source)->st_ino != resolved->stat.st_ino ||
        source_stat(source)->st_dev != resolved->stat.st_dev)
        refuse("%s was replaced while it was being opened; try again", name);
    folder_depend_on(folder, source, resolved);
    return source;
}

void folder_merge_access(Folder *folder, const Resolved *file)
{
    if (folder->access.st_mode)
        access_merge(&folder->access, file);
    else
        PUSH(folder->arena, folder->read_early, *file);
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
    Source *source = folder_open_resolved(folder, path, &resolved);
    access_merge(&folder->access, &resolved);
    while (folder->read_early.count)
        access_merge(&folder->access, &folder->read_early.items[--folder->read_early.count]);
    folder_claim(folder, path);
    return source;
}

/* ---- Change ---- */

static bool listing_is_current(const Folder *folder)
{
    if (site_only_name(folder->site, folder->path))
        return true;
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

static void refuse_changed_paths(void *argument)
{
    const Probe *probe = argument;
    const Folder *folder = probe->folder;
    Resolved resolved;
    FOR_EACH(path, folder->absent)
        if (site_resolve(probe->scratch, folder->site, folder->path, *path, &resolved))
            refuse("%s has appeared", *path);
    FOR_EACH(gate, folder->gates) {
        resolved = (Resolved){.path = gate->path};
        if (lstat(gate->path, &resolved.stat) || gate_access(&resolved) != gate->access)
            refuse("the rights to %s have changed", gate->path);
    }
}

static bool paths_are_current(const Folder *folder)
{
    Probe probe = {folder, arena_new()};
    Error error;
    bool current = probe.scratch && attempt(refuse_changed_paths, &probe, &error);
    arena_free(probe.scratch);
    return current;
}

bool folder_is_current(const Folder *folder)
{
    FOR_EACH(source, folder->sources)
        if (!source_is_current(*source))
            return false;
    FOR_EACH(mark, folder->marks)
        if (!mark_is_current(mark))
            return false;
    FOR_EACH(listing, folder->listings)
        if (!listing_is_current(*listing))
            return false;
    return listing_is_current(folder) && paths_are_current(folder);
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

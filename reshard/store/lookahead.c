#include "reshard/store/lookahead.h"

#include <ctype.h>
#include <sys/param.h>

#include "reshard/format/safetensors.h"

enum {
    FILE_END = 16 << 10, /* enough for the pickle and the directory of a small archive */
    GROWTH = 3,
    MOST_AHEAD = 256,
};

typedef struct {
    Folder *folder;
    Arena *scratch;
    const char *path;
    Source *source; /* NULL if it could not be opened, or needs no fetching */
} Early;

typedef VECTOR(Early) Batch;

/* The path without its digits: "mp_rank_/model_optim_rng.pt". */
static const char *kind_of_path(Arena *arena, const char *path)
{
    char *kind = arena_strdup(arena, path), *end = kind;
    for (; *path; path++)
        if (!isdigit((unsigned char)*path))
            *end++ = *path;
    *end = '\0';
    return kind;
}

static void add(Folder *folder, Arena *scratch, Batch *batch, const char *path)
{
    if (map_get(&folder->opened_early, path))
        return;
    map_set(folder->arena, &folder->opened_early, path, NEW(folder->arena, Source *));
    PUSH(scratch, *batch, (Early){folder, scratch, path, NULL});
}

/* Adds up to `count` further paths that differ from `path` only in the digits of their first component. */
static void add_alike(Folder *folder, Arena *scratch, Batch *batch, const char *path, size_t count)
{
    const char *kind = kind_of_path(scratch, path);
    size_t end = batch->count + count;
    FOR_EACH(name, folder->names) {
        if (batch->count == end)
            return;
        const char *other = arena_printf(scratch, "%s%s", name->name, path + strcspn(path, "/"));
        if (!strcmp(kind_of_path(scratch, other), kind))
            add(folder, scratch, batch, other);
    }
}

static void expect_ends(void *argument)
{
    Early *early = argument;
    Folder *folder = early->folder;
    Resolved resolved;
    if (!site_resolve(early->scratch, folder->site, folder->path, early->path, &resolved))
        return;
    early->source = source_open(folder->arena, path_join(early->scratch, folder->path, early->path),
                                path_join(early->scratch, folder->relative, early->path));
    *(Source **)map_get(&folder->opened_early, early->path) = early->source;
    uint64_t size = (uint64_t)source_stat(early->source)->st_size, end = MIN(size, FILE_END);
    if (size == 0 || (source_is_cached(early->source, 0) && source_is_cached(early->source, size - 1))) {
        early->source = NULL;
        return;
    }
    source_prefetch(early->source, 0, end);
    source_prefetch(early->source, size - end, end);
}

static void expect_rest(void *argument)
{
    const Early *early = argument;
    const Recipe *file = recipe_source(early->scratch, early->source);
    torch_expect(early->scratch, file);
    safetensors_expect(file);
}

void lookahead_headers(Folder *folder, const char *const *paths, size_t count)
{
    Arena *scratch = arena_child(folder->arena);
    const char *kind = kind_of_path(scratch, paths[0]);
    if (!map_get(&folder->parsed_counts, kind))
        map_set(folder->arena, &folder->parsed_counts, kind, NEW(folder->arena, size_t));
    size_t *parsed = map_get(&folder->parsed_counts, kind);
    Batch batch = {0};
    for (size_t i = 0; i < count; i++)
        add(folder, scratch, &batch, paths[i]);
    if (batch.count)
        add_alike(folder, scratch, &batch, paths[0], MIN(GROWTH * *parsed, MOST_AHEAD));
    *parsed += count;

    Error error;
    FOR_EACH(early, batch)
        attempt_nested(expect_ends, early, &error);
    Arena *parsing = arena_child(scratch);
    FOR_EACH(early, batch) {
        early->scratch = parsing;
        if (early->source && batch.count > 1)
            attempt_nested(expect_rest, early, &error);
        arena_clear(parsing);
    }
    arena_clear(scratch);
}

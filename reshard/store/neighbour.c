#include "reshard/store/neighbour.h"

#include <errno.h>
#include <unistd.h>

#include "reshard/base/pattern.h"
#include "reshard/format/text/json.h"
#include "reshard/format/text/yaml.h"
#include "reshard/store/access.h"

typedef struct {
    Arena *arena;
    NeighbourUse use;
    const char *text;
    Neighbour *neighbour;
} Parse;

static void parse_content(void *argument)
{
    const Parse *parse = argument;
    const char *name = source_name(parse->neighbour->source);
    size_t size = (size_t)source_stat(parse->neighbour->source)->st_size;
    parse->neighbour->content = parse->use == NEIGHBOUR_JSON
                                    ? json_read(parse->arena, parse->text, size, name)
                                    : yaml_read(parse->arena, parse->text, size, name).root;
}

/* What is wrong with the file itself is kept for whoever asks for its content; a failing disk is refused. */
static void read_neighbour(Folder *folder, const char *path, const Resolved *resolved, NeighbourUse use,
                           Neighbour *neighbour)
{
    Arena *arena = folder->arena;
    const char *name = path_join(arena, folder->relative, path);
    if (access(resolved->path, R_OK) && errno == EACCES) {
        neighbour->problem = arena_printf(arena, "cannot read %s: %s", name, strerror(errno));
        return;
    }
    if (use != NEIGHBOUR_BYTES && resolved->stat.st_size > MAX_CONFIG_SIZE) {
        neighbour->problem =
            arena_printf(arena, "%s is too large to be a configuration file; the limit is %d MiB", name,
                         MAX_CONFIG_SIZE >> 20);
        return;
    }
    neighbour->source = folder_open_resolved(folder, path, resolved);
    access_merge(&neighbour->access, resolved);
    if (use == NEIGHBOUR_BYTES)
        return;
    folder_merge_access(folder, resolved);

    Parse parse = {arena, use, recipe_load(arena, recipe_source(arena, neighbour->source)), neighbour};
    Error error;
    if (!attempt_nested(parse_content, &parse, &error))
        neighbour->problem = arena_strdup(arena, error.message);
}

Neighbour *neighbour_open(Folder *folder, const char *path, NeighbourUse use)
{
    Neighbour *neighbour = map_get(&folder->neighbours, path);
    if (neighbour)
        return neighbour;
    neighbour = NEW(folder->arena, Neighbour);
    map_set(folder->arena, &folder->neighbours, path, neighbour);

    Resolved resolved;
    neighbour->exists = folder_resolve(folder, path, &resolved) && S_ISREG(resolved.stat.st_mode);
    if (neighbour->exists && use != NEIGHBOUR_PRESENCE)
        read_neighbour(folder, path, &resolved, use, neighbour);
    return neighbour;
}

const Neighbour *folder_neighbour(Folder *folder, const char *path)
{
    /* Trackers change at every save, and only their presence matters here. */
    return neighbour_open(folder, path,
                          pattern_match("*.json", path, NULL) ? NEIGHBOUR_JSON : NEIGHBOUR_PRESENCE);
}

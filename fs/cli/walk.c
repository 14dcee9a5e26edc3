#include "fs/cli/walk.h"

#include "fs/base/listing.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "reshard/base/log.h"
#include "reshard/base/map.h"
#include "reshard/store/names.h"

typedef struct {
    Walk *walk;
    const char *path;
    size_t parent;
    const Entry *entry;
    const Origin *origin;
} Addition;

static void add_item(void *argument)
{
    const Addition *addition = argument;
    const Entry *entry = addition->entry;
    const Origin *origin = addition->origin;
    Arena *arena = addition->walk->arena;
    Item item = {.path = arena_strdup(arena, addition->path),
                 .stat = entry->stat,
                 .generation = entry->generation,
                 .is_tracker = entry->is_tracker,
                 .parent = addition->parent,
                 .tag = origin->tag ? arena_strdup(arena, origin->tag) : NULL,
                 .version = origin->version,
                 .shards_in = entry->rank ? arena_strdup(arena, origin->shards_in) : NULL};
    char path[PATH_MAX];
    if (entry->rank && origin->follows_newest && origin_path_in_tag(origin, item.path, path, &(Error){0}))
        item.path_in_tag = arena_strdup(arena, path);
    PUSH(arena, addition->walk->items, item);
}

static bool add(Walk *walk, const char *path, size_t parent, Error *error)
{
    Origin origin;
    SCOPED(entry) Entry *entry = engine_trace(walk->engine, walk->view, path, &origin, error);
    return entry && attempt(add_item, &(Addition){walk, path, parent, entry, &origin}, error);
}

static bool visit_folder(Walk *walk, size_t index, Error *error);

static bool visit(Walk *walk, size_t parent, const char *name, Error *error)
{
    char path[PATH_MAX];
    size_t index = walk->items.count;
    if (pathname_join(path, walk->items.items[parent].path, name, error) && add(walk, path, parent, error) &&
        (!S_ISDIR(walk->items.items[index].stat.st_mode) || visit_folder(walk, index, error)))
        return true;
    if (error->code != EACCES || strcmp(name, "lost+found") != 0)
        return false;
    log_notice("%s is not readable by this user, and is left out", path);
    walk->items.count = index;
    return true;
}

/* Trackers are looked at before the listing, which so has every tag that they name, and has it whole. */
static bool visit_folder(Walk *walk, size_t index, Error *error)
{
    bool visited[TRACKER_COUNT];
    for (size_t i = 0; i < TRACKER_COUNT; i++) {
        size_t count = walk->items.count;
        visited[i] = visit(walk, index, tracker_names[i], error);
        if (!visited[i] && (error->code != ENOENT || walk->items.count != count))
            return false;
    }
    SCOPED(listing) Listing names = {0};
    if (!listing_add_view(&names, walk->engine, walk->view, walk->items.items[index].path, error))
        return false;
    FOR_EACH(listed, names) {
        bool is_new = true;
        for (size_t i = 0; i < TRACKER_COUNT; i++)
            is_new &= !visited[i] || strcmp(listed->name, tracker_names[i]) != 0;
        if (is_new && !visit(walk, index, listed->name, error))
            return false;
    }
    return true;
}

static void find_originals(void *argument)
{
    Walk *walk = argument;
    Map shards = {0};
    FOR_EACH(item, walk->items)
        if (item->shards_in)
            map_set(walk->arena, &shards, item->path, item);
    FOR_EACH(item, walk->items) {
        const Item *original = item->path_in_tag ? map_get(&shards, item->path_in_tag) : NULL;
        if (original && original->version == item->version)
            item->original = original;
    }
}

bool walk_view(Walk *walk, Engine *engine, const View *view, Error *error)
{
    *walk = (Walk){.engine = engine, .view = view, .arena = arena_new()};
    if (!walk->arena)
        return error_set(error, ENOMEM, "out of memory");
    return add(walk, "", 0, error) && visit_folder(walk, 0, error) && attempt(find_originals, walk, error);
}

Entry *walk_entry(const Walk *walk, const Item *item, Error *error)
{
    Entry *entry = engine_lookup(walk->engine, walk->view, item->path, error);
    if (!entry || (entry->generation == item->generation && entry_is_current(entry)))
        return entry;
    entry_release(entry);
    error_set(error, ESTALE, "the source of %s has changed meanwhile; run the command again", item->path);
    return NULL;
}

void drop_walk(Walk *walk)
{
    arena_free(walk->arena);
    *walk = (Walk){0};
}

#include "fs/cli/walk.h"

#include "fs/base/listing.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"

typedef struct {
    Walk *walk;
    Item item;
} Addition;

static void add_item(void *argument)
{
    Addition *addition = argument;
    Walk *walk = addition->walk;
    addition->item.path = arena_strdup(walk->arena, addition->item.path);
    PUSH(walk->arena, walk->items, addition->item);
}

static bool visit(Walk *walk, const char *path, Error *error)
{
    Entry *entry = engine_lookup(walk->engine, walk->view, path, error);
    if (!entry)
        return false;
    Addition addition = {walk, {path, entry->stat, entry->generation, entry->is_tracker, 0}};
    entry_release(entry);
    if (!attempt(add_item, &addition, error))
        return false;

    SCOPED(listing) Listing names = {0};
    if (S_ISDIR(addition.item.stat.st_mode) &&
        !listing_add_view(&names, walk->engine, walk->view, path, error))
        return false;
    FOR_EACH(listed, names) {
        char child[PATH_MAX];
        if (!pathname_join(child, path, listed->name, error) || !visit(walk, child, error))
            return false;
    }
    return true;
}

bool walk_view(Walk *walk, Engine *engine, const View *view, Error *error)
{
    *walk = (Walk){.engine = engine, .view = view, .arena = arena_new()};
    return walk->arena ? visit(walk, "", error) : error_set(error, ENOMEM, "out of memory");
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

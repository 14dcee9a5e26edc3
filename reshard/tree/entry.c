/* The files and folders that look-ups hand out. */
#include "reshard/scan/access.h"
#include "reshard/tree/tree.h"

typedef struct {
    Entry entry;
    Item *_Atomic item; /* the one whose value this is */
    Source *source;     /* if it is a source file, passed through */
} Held;

void entry_retain(Entry *entry)
{
    item_retain(((Held *)entry)->item);
}

void entry_release(Entry *entry)
{
    if (entry)
        item_release(((Held *)entry)->item);
}

static void retain_owner(void *entry)
{
    entry_retain(entry);
}

static void release_owner(void *entry)
{
    entry_release(entry);
}

bool entry_is_current(Entry *entry)
{
    Held *held = (Held *)entry;
    Item *presentation = item_parent(held->item);
    if (presentation)
        return scan_is_current(item_parent(presentation));
    if (!held->source || source_is_current(held->source))
        return true;
    item_forget(held->item);
    return false;
}

static void set_size(Entry *entry, const Recipe *recipe)
{
    entry->content = (Readable){recipe, entry, retain_owner, release_owner};
    entry->stat.st_size = (off_t)recipe_size(recipe);
    entry->stat.st_blocks = (entry->stat.st_size + 511) / 512;
}

static Resolved resolve(Arena *arena, const Folder *folder, const char *path)
{
    Resolved resolved;
    if (!site_resolve(arena, folder->site, folder->path, path, &resolved))
        refuse_errno("cannot open %s%s", folder->label, path);
    return resolved;
}

static void *make_virtual(Arena *arena, void *context)
{
    const VirtualFile *file = context;
    const Folder *folder = file->plan->checkpoint->folder;
    Held *held = NEW(arena, Held);
    Entry *entry = &held->entry;
    *entry = (Entry){.generation = folder_generation(folder),
                     .rank = file->rank,
                     .sources = file->sources,
                     .is_tracker = file->is_tracker,
                     .tag = file->rank ? folder->relative : NULL};
    const Neighbour *origin = file->origin ? map_get(&folder->neighbours, file->origin) : NULL;
    if (origin && origin->source) {
        entry->stat = origin->access;
        PUSH(arena, entry->sources, path_join(arena, folder->relative, file->origin));
    } else {
        entry->stat = folder->access;
    }
    if (!entry->sources.count)
        FOR_EACH(source, folder->sources)
            PUSH(arena, entry->sources, source_name(*source));
    set_size(entry, file->build(arena, file));
    return held;
}

static void *make_passed(Arena *arena, void *context)
{
    const Target *target = context;
    const Folder *folder = target->scan.folder;
    const char *name = arena_strdup(arena, path_join(arena, folder->relative, target->name->name));
    Resolved resolved = resolve(arena, folder, target->name->name);
    Held *held = NEW(arena, Held);
    Entry *entry = &held->entry;
    held->source = source_open(arena, path_join(arena, folder->path, target->name->name), name);
    if (source_stat(held->source)->st_ino != resolved.stat.st_ino)
        refuse("%s was replaced while it was being opened; try again", name);
    resolved.stat = *source_stat(held->source);
    access_merge(&entry->stat, &resolved);
    entry->generation = source_generation(held->source);
    entry->is_tracker = is_tracker_name(target->name->name);
    PUSH(arena, entry->sources, name);
    set_size(entry, recipe_cached(arena, recipe_source(arena, held->source)));
    return held;
}

static void *make_folder(Arena *arena, void *context)
{
    const Target *target = context;
    const Folder *folder = target->virtual ? target->presentation->folder : target->scan.folder;
    /* A virtual folder is like the one that it hides, or else like the one that holds it. */
    const Name *name = target->virtual ? folder_name(folder, target->virtual->path) : target->name;
    bool has_own = name && name->kind == NAME_FOLDER && !name->claimed;
    Resolved resolved = resolve(arena, folder, has_own ? name->name : "");
    Held *held = NEW(arena, Held);
    access_merge(&held->entry.stat, &resolved);
    held->entry.stat.st_size = resolved.stat.st_size;
    return held;
}

static Entry *get(Request *request, Item *parent, const char *key, void *(*make)(Arena *, void *),
                  const void *context)
{
    Item *item = memo_get(request->engine->memo, request->arena, parent, key, make, (void *)context);
    Held *held = item_value(item);
    held->item = item;
    return &held->entry;
}

Entry *tree_entry(Request *request, const Target *target)
{
    if (target->virtual && target->virtual->file)
        return get(request, target->presentation->item, target->virtual->path, make_virtual,
                   target->virtual->file);
    if (target->virtual || !target->name || target->name->kind == NAME_FOLDER)
        return get(request, NULL, NULL, make_folder, target);

    const Folder *folder = target->scan.folder;
    const char *key = arena_printf(request->arena, "file %zu %s %s/%s", strlen(folder->relative),
                                   folder->relative, folder->path, target->name->name);
    Entry *entry = get(request, NULL, key, make_passed, target);
    return entry_is_current(entry) ? entry : get(request, NULL, key, make_passed, target);
}

/* The files and folders that look-ups hand out. */
#include <inttypes.h>

#include "reshard/recipe/fingerprint.h"
#include "reshard/recipe/read.h"
#include "reshard/store/access.h"
#include "reshard/tree/tree.h"

typedef struct {
    Entry entry;
    Item *_Atomic item; /* the one whose value this is */
    Source *source;     /* if it is a source file, passed through */
    Entry *original;    /* if it is another entry under a narrower mode */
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
    if (held->original)
        held = (Held *)held->original;
    Item *presentation = item_parent(held->item);
    if (presentation)
        return scan_is_current_to_open(item_parent(presentation));
    if (!held->source || source_is_current(held->source))
        return true;
    item_forget(held->item);
    return false;
}

static void set_content(Entry *entry, const Recipe *recipe)
{
    entry->content = (Readable){recipe, entry, retain_owner, release_owner};
}

static void set_size(Entry *entry, uint64_t size)
{
    entry->stat.st_size = (off_t)size;
    entry->stat.st_blocks = (entry->stat.st_size + 511) / 512;
}

/* Tools take equal sizes and times for equal bytes, yet other options, rules or tags can give a file other
 * bytes under its sources' times. So the seconds are the sources', and the nanoseconds a fingerprint. */
static void stamp(struct timespec *time, uint64_t fingerprint)
{
    time->tv_nsec = (long)(fingerprint % 1000000000);
}

/* The kernel checks a mode that it may have kept for a second. A new generation makes it look again. */
static uint64_t generation_under(const struct stat *access, uint64_t generation)
{
    return generation ^ access_hash(access);
}

static Resolved resolve(Arena *arena, const Folder *folder, const char *path)
{
    Resolved resolved;
    if (!site_resolve(arena, folder->site, folder->path, path, &resolved))
        refuse_errno("cannot open %s%s", folder->label, path);
    return resolved;
}

/* The entry of a measured file, without its content and sources. */
static void *make_measured(Arena *arena, void *context)
{
    const PathEnd *end = context;
    const Virtual *virtual = end->virtual;
    Held *held = NEW(arena, Held);
    Entry *entry = &held->entry;
    *entry = (Entry){.stat = *virtual->access, .rank = virtual->rank, .is_tracker = virtual->is_tracker};
    set_size(entry, virtual->size);
    entry->generation = generation_under(&entry->stat, end->presentation->generation);
    stamp(&entry->stat.st_mtim, virtual->fingerprint);
    stamp(&entry->stat.st_ctim, virtual->fingerprint);
    return held;
}

static void *make_virtual(Arena *arena, void *context)
{
    const Presentation *presentation = ((const PathEnd *)context)->presentation;
    Virtual *virtual = (Virtual *)((const PathEnd *)context)->virtual;
    const VirtualFile *file = virtual->file;
    const Recipe *recipe = file->build(arena, file);
    stats.files_laid_out++;
    virtual->size = recipe_size(recipe);
    virtual->fingerprint = recipe_fingerprint(recipe);
    virtual->is_measured = true;
    Held *held = make_measured(arena, context);
    Entry *entry = &held->entry;
    set_content(entry, recipe);
    entry->sources = file->sources;
    if (tree_rewritten(presentation, file))
        PUSH(arena, entry->sources, path_join(arena, presentation->folder->relative, file->origin));
    if (!entry->sources.count)
        entry->sources = presentation->source_names;
    return held;
}

static void *make_passed(Arena *arena, void *context)
{
    const PathEnd *end = context;
    const Folder *folder = end->scan.folder;
    const char *name = arena_strdup(arena, path_join(arena, folder->relative, end->name->name));
    Resolved resolved = resolve(arena, folder, end->name->name);
    Held *held = NEW(arena, Held);
    Entry *entry = &held->entry;
    held->source = source_open(arena, path_join(arena, folder->path, end->name->name), name);
    if (source_stat(held->source)->st_ino != resolved.stat.st_ino)
        refuse("%s was replaced while it was being opened; try again", name);
    resolved.stat = *source_stat(held->source);
    access_merge(&entry->stat, &resolved);
    entry->generation = generation_under(&entry->stat, source_generation(held->source));
    stamp(&entry->stat.st_ctim, source_fingerprint(held->source));
    if (source_identity(held->source)->place)
        stamp(&entry->stat.st_mtim, source_fingerprint(held->source));
    entry->is_tracker = is_tracker_name(end->name->name);
    PUSH(arena, entry->sources, name);
    set_content(entry, recipe_cached(arena, recipe_source(arena, held->source)));
    set_size(entry, recipe_size(entry->content.recipe));
    return held;
}

static void *make_folder(Arena *arena, void *context)
{
    const PathEnd *end = context;
    const Folder *folder = end->virtual ? end->presentation->folder : end->scan.folder;
    /* A virtual folder is like the one that it hides, or else like the one that holds it. */
    const Name *name = end->virtual ? folder_name(folder, end->virtual->path) : end->name;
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
    Item *item = memo_get(parent ? item_memo(parent) : request->engine->memo, request->arena, parent, key,
                          make, (void *)context);
    Held *held = item_value(item);
    held->item = item;
    return &held->entry;
}

static Entry *get_passed(Request *request, const PathEnd *end)
{
    const Folder *folder = end->scan.folder;
    /* The folders on a link's way can be closed while its file stays as it is. */
    Resolved resolved = resolve(request->arena, folder, end->name->name);
    struct stat access = {0};
    access_merge(&access, &resolved);
    const char *key = arena_printf(request->arena, "file %" PRIx64 " %zu %s %s/%s", access_hash(&access),
                                   strlen(folder->relative), folder->relative, folder->path, end->name->name);
    Entry *entry = get(request, NULL, key, make_passed, end);
    return entry_is_current(entry) ? entry : get(request, NULL, key, make_passed, end);
}

/* ---- What is shown in another folder than its own, such as the newest tag at the root ---- */

typedef struct {
    Entry *original;
    struct stat stat;
} Narrowing;

static void *make_narrowed(Arena *arena, void *context)
{
    const Narrowing *narrowing = context;
    Held *held = NEW(arena, Held);
    held->entry = *narrowing->original;
    held->entry.stat = narrowing->stat;
    if (held->entry.generation)
        held->entry.generation = generation_under(&narrowing->stat, held->entry.generation);
    held->original = narrowing->original;
    entry_retain(held->original);
    arena_defer(arena, release_owner, held->original);
    return held;
}

/* The kernel checks the folders of the view's path. Those that only the source's path has go into the mode.
 */
static Entry *narrow_by_skipped_folders(Request *request, const PathEnd *end, Entry *entry)
{
    const Folder *shown_in = end->scan.folder;
    const Folder *home = end->presentation->folder;
    if (!shown_in || shown_in == home)
        return entry;
    const char *into_home = arena_printf(request->arena, "./%s/.", home->relative);
    Resolved way;
    if (!site_resolve(request->arena, home->site, home->site->root, into_home, &way))
        refuse_errno("cannot open %s", home->label);
    Narrowing narrowing = {entry, entry->stat};
    FOR_EACH(gate, way.gates)
        if (!path_within(gate->path, shown_in->path))
            access_pass_gate(&narrowing.stat, gate);
    if (narrowing.stat.st_mode == entry->stat.st_mode)
        return entry;
    return get(request, NULL, NULL, make_narrowed, &narrowing);
}

Entry *tree_entry(Request *request, const PathEnd *end)
{
    const Virtual *virtual = end->virtual;
    if (!virtual && end->name && end->name->kind != NAME_FOLDER)
        return get_passed(request, end);
    Entry *entry = virtual && !virtual->is_folder
                       ? get(request, end->presentation->item, virtual->path, make_virtual, end)
                       : get(request, NULL, NULL, make_folder, end);
    return virtual ? narrow_by_skipped_folders(request, end, entry) : entry;
}

Entry *tree_stat(Request *request, const PathEnd *end)
{
    const Virtual *virtual = end->virtual;
    if (virtual && !virtual->is_folder && !virtual->file && !virtual->is_measured)
        return NULL;
    if (!virtual || !virtual->is_measured)
        return tree_entry(request, end);
    Entry *entry = get(request, end->presentation->item, NULL, make_measured, end);
    return narrow_by_skipped_folders(request, end, entry);
}

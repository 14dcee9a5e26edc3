/* Getting the current scan of a folder, or the summary that stands for it. */
#include <errno.h>

#include "reshard/layout/layout.h"
#include "reshard/tree/tree.h"

enum {
    MAX_DEPTH = 64,
    /* Looking at every file of a larger folder on each look-up would make `ls -l` quadratic. */
    SMALL_FOLDER = 64,
    MANY_SOURCES = 256, /* and with so many, so would doing that on each open */
};

typedef struct {
    const Folder *folder;
    const Presentation *summary; /* or NULL */
    const char *key;
    uint64_t found;          /* see find_checkpoints() */
    struct timespec changed; /* the folder's own time, before it was listed */
    atomic_int_fast64_t checked;
    atomic_int_fast64_t found_again; /* when, for a summary */
    Newest *newest;                  /* NULL for a small folder */
} Scanned;

typedef struct {
    const Request *request;
    const char *relative;
    const Resolved *resolved;
    const char *key;
} Order;

/* The first half of a scan. `found` gets a digest of the result, which also depends on other folders: on a
 * descriptor above this one, and on whether the source has a model that some family knows. */
static Folder *find_checkpoints(Arena *arena, const Order *order, uint64_t *found)
{
    Folder *folder =
        folder_list(arena, &order->request->engine->site, order->resolved->path, order->relative);
    folder->with_optimizer = !order->request->view->drop_optimizer;
    tree_set_needs(folder, order->request->view);
    layouts_find(folder);
    uint64_t result[] = {folder->needs.any_model, folder->checkpoints.count, folder_generation(folder)};
    *found = hash_bytes(result, sizeof result);
    return folder;
}

static void *make_scan(Arena *arena, void *context)
{
    const Order *order = context;
    Scanned *scanned = NEW(arena, Scanned);
    Folder *folder = find_checkpoints(arena, order, &scanned->found);
    layouts_read(folder);
    scanned->folder = folder;
    if (folder->names.count > SMALL_FOLDER && !folder->checkpoints.count)
        scanned->newest = newest_new(arena);
    scanned->key = arena_strdup(arena, order->key);
    scanned->changed = order->resolved->stat.st_ctim;
    scanned->checked = clock_milliseconds();
    return scanned;
}

static bool scan_is_current(Item *scan)
{
    Scanned *scanned = item_value(scan);
    if (!folder_is_current(scanned->folder)) {
        item_forget(scan);
        return false;
    }
    scanned->checked = clock_milliseconds();
    return true;
}

bool scan_is_current_to_open(Item *scan)
{
    const Scanned *scanned = item_value(scan);
    return (scanned->folder->sources.count > MANY_SOURCES &&
            clock_milliseconds() - scanned->checked < TRUST_MILLISECONDS) ||
           scan_is_current(scan);
}

static bool is_trusted(const Scanned *scanned, const struct stat *now)
{
    const Folder *folder = scanned->folder;
    return (folder->names.count > SMALL_FOLDER ||
            folder->sources.count + folder->marks.count > MANY_SOURCES) &&
           clock_milliseconds() - scanned->checked < TRUST_MILLISECONDS &&
           time_equal(now->st_ctim, scanned->changed);
}

static bool may_use(Item *scan, const struct stat *now)
{
    return is_trusted(item_value(scan), now) || scan_is_current(scan);
}

static Scan scan_of(Item *item)
{
    const Scanned *scanned = item_value(item);
    return (Scan){item, scanned->folder, scanned->summary, scanned->newest};
}

/* ---- Summaries ---- */

static const char *summary_key(Arena *arena, const char *view, const char *scan_key)
{
    return arena_printf(arena, "%s %s", view, scan_key);
}

typedef struct {
    const Scanned *scanned;
    const char *view;
    const Presentation *presentation;
} Dropped;

static void *make_summary(Arena *arena, void *context)
{
    const Dropped *dropped = context;
    const Presentation *summary = presentation_summary(arena, dropped->presentation);
    Scanned *scanned = NEW(arena, Scanned);
    *scanned = (Scanned){summary->folder, summary, .found = dropped->scanned->found,
                         .changed = dropped->scanned->changed};
    return scanned;
}

static void store_summary(Request *request, void *context)
{
    const Dropped *dropped = context;
    const char *key = summary_key(request->arena, dropped->view, dropped->scanned->key);
    Item *older = memo_find(request->engine->summaries, request->arena, key);
    if (older)
        item_forget(older);
    memo_get(request->engine->summaries, request->arena, NULL, key, make_summary, context);
}

void scan_leave_summary(Engine *engine, Item *scan, const char *view, const Presentation *presentation)
{
    if (!engine->is_closing && !item_is_forgotten(scan))
        request_run(engine, NULL, store_summary, &(Dropped){item_value(scan), view, presentation},
                    &(Error){0});
}

/* A scan sees changes in other folders once it has expired. A summary never expires, so it must look. */
static bool is_found_again(Item *summary, const Order *order)
{
    Scanned *scanned = item_value(summary);
    if (clock_milliseconds() - scanned->found_again < TRUST_MILLISECONDS)
        return true;
    uint64_t found;
    find_checkpoints(order->request->arena, order, &found);
    if (found == scanned->found)
        scanned->found_again = clock_milliseconds();
    return found == scanned->found;
}

/* A summary goes when its folder is scanned again, so `stat` never contradicts what an `open` has found. */
static Item *find_summary(const Order *order)
{
    const Request *request = order->request;
    char view[VIEW_NAME_SIZE];
    view_name(request->view, view);
    Item *item =
        memo_find(request->engine->summaries, request->arena, summary_key(request->arena, view, order->key));
    if (!item ||
        (request->takes_summaries && may_use(item, &order->resolved->stat) && is_found_again(item, order)))
        return item;
    item_forget(item);
    return NULL;
}

/* ---- Scans ---- */

static Scan scan_folder(Request *request, const char *base, const char *name, const char *relative)
{
    Resolved resolved;
    if (!site_resolve(request->arena, &request->engine->site, base, name, &resolved))
        refuse_errno("cannot open %s", path_join(request->arena, base, name));
    Needs needs = layouts_needs(&request->engine->site, request->view);
    const char *key = arena_printf(request->arena, "scan %d%d%d%d%d%d%d%d %s %zu %s %s",
                                   request->view->drop_optimizer, needs.master_weights, needs.merged_lora,
                                   needs.description, needs.any_model, needs.tensors_only, needs.tokenizer,
                                   needs.floats, needs.float_type ? needs.float_type->name : "",
                                   strlen(relative), relative, resolved.path);
    Order order = {request, relative, &resolved, key};
    Item *item = find_summary(&order);
    if (item)
        return scan_of(item);
    Memo *memo = request->engine->memo;
    item = memo_get(memo, request->arena, NULL, key, make_scan, &order);
    if (!may_use(item, &resolved.stat))
        item = memo_get(memo, request->arena, NULL, key, make_scan, &order);
    return scan_of(item);
}

Scan tree_descend(Request *request, Scan parent, const char *name)
{
    const char *relative = path_join(request->arena, parent.folder->relative, name);
    size_t depth = 1;
    for (const char *slash = relative; (slash = strchr(slash, '/')); slash++)
        depth++;
    if (depth > MAX_DEPTH)
        refuse_code(ELOOP, "%s is more than %d folders deep; do its links form a circle?", relative,
                    MAX_DEPTH);
    return scan_folder(request, parent.folder->path, name, relative);
}

Scan tree_scan(Request *request, const char *relative)
{
    return scan_folder(request, request->engine->site.root, relative, relative);
}

/* Getting the current scan of a folder. */
#include <errno.h>
#include <time.h>

#include "reshard/layout/hf.h"
#include "reshard/layout/layout.h"
#include "reshard/tree/tree.h"

enum {
    MAX_DEPTH = 64,
    /* Looking at every file of a larger folder on each look-up would make `ls -l` quadratic. */
    SMALL_FOLDER = 64,
    TRUST_MILLISECONDS = 1000,
};

typedef struct {
    Folder *folder;
    struct timespec changed; /* the folder's own time, before it was listed */
    atomic_int_fast64_t checked;
} Scanned;

typedef struct {
    const Request *request;
    const char *relative;
    const Resolved *resolved;
} Order;

static int64_t milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void *make_scan(Arena *arena, void *context)
{
    const Order *order = context;
    Scanned *scanned = NEW(arena, Scanned);
    scanned->changed = order->resolved->stat.st_ctim;
    scanned->folder =
        folder_list(arena, &order->request->engine->site, order->resolved->path, order->relative);
    scanned->folder->with_optimizer = !order->request->view->drop_optimizer;
    layouts_find(scanned->folder);
    layouts_read(scanned->folder);
    scanned->checked = milliseconds();
    return scanned;
}

bool scan_is_current(Item *scan)
{
    Scanned *scanned = item_value(scan);
    if (!folder_is_current(scanned->folder)) {
        item_forget(scan);
        return false;
    }
    scanned->checked = milliseconds();
    return true;
}

static bool is_trusted(const Scanned *scanned, const struct stat *now)
{
    return scanned->folder->names.count > SMALL_FOLDER &&
           milliseconds() - scanned->checked < TRUST_MILLISECONDS &&
           now->st_ctim.tv_sec == scanned->changed.tv_sec && now->st_ctim.tv_nsec == scanned->changed.tv_nsec;
}

static Scan scan_folder(Request *request, const char *base, const char *name, const char *relative)
{
    Resolved resolved;
    if (!site_resolve(request->arena, &request->engine->site, base, name, &resolved))
        refuse_errno("cannot open %s", path_join(request->arena, base, name));
    Order order = {request, relative, &resolved};
    const char *key = arena_printf(request->arena, "scan %d %zu %s %s", request->view->drop_optimizer,
                                   strlen(relative), relative, resolved.path);
    Memo *memo = request->engine->memo;
    Item *item = memo_get(memo, request->arena, NULL, key, make_scan, &order);
    if (!is_trusted(item_value(item), &resolved.stat) && !scan_is_current(item))
        item = memo_get(memo, request->arena, NULL, key, make_scan, &order);
    return (Scan){item, ((const Scanned *)item_value(item))->folder};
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

Scan tree_newest_scan(Request *request)
{
    const Site *site = &request->engine->site;
    const char *newest = tree_newest(request->arena, folder_list(request->arena, site, site->root, ""));
    Scan scan = tree_scan(request, newest ? newest : "");
    if (!scan.folder->checkpoints.count)
        hf_refuse_passed_over(request->arena, scan.folder);
    if (!scan.folder->checkpoints.count)
        refuse("there is no checkpoint in %s; give a folder of shards such as mp_rank_00_model_states.pt, a "
               "folder "
               "of tags with `latest` or `latest_checkpointed_iteration.txt`, or a JSON descriptor",
               scan.folder->path);
    return scan;
}

/* Getting the current scan of a folder. */
#include <errno.h>
#include <time.h>

#include "reshard/layout/hf/hf.h"
#include "reshard/layout/layout.h"
#include "reshard/layout/peft/peft.h"
#include "reshard/tree/tree.h"

enum {
    MAX_DEPTH = 64,
    /* Looking at every file of a larger folder on each look-up would make `ls -l` quadratic. */
    SMALL_FOLDER = 64,
    MANY_SOURCES = 256, /* and with so many, so would doing that on each open */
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
    tree_set_needs(scanned->folder, order->request->view);
    layouts_find(scanned->folder);
    layouts_read(scanned->folder);
    scanned->checked = milliseconds();
    return scanned;
}

static bool scan_is_current(Item *scan)
{
    Scanned *scanned = item_value(scan);
    if (!folder_is_current(scanned->folder)) {
        item_forget(scan);
        return false;
    }
    scanned->checked = milliseconds();
    return true;
}

bool scan_is_current_to_open(Item *scan)
{
    const Scanned *scanned = item_value(scan);
    return (scanned->folder->sources.count > MANY_SOURCES &&
            milliseconds() - scanned->checked < TRUST_MILLISECONDS) ||
           scan_is_current(scan);
}

static bool is_trusted(const Scanned *scanned, const struct stat *now)
{
    return (scanned->folder->names.count > SMALL_FOLDER || scanned->folder->sources.count > MANY_SOURCES) &&
           milliseconds() - scanned->checked < TRUST_MILLISECONDS &&
           now->st_ctim.tv_sec == scanned->changed.tv_sec && now->st_ctim.tv_nsec == scanned->changed.tv_nsec;
}

static Scan scan_folder(Request *request, const char *base, const char *name, const char *relative)
{
    Resolved resolved;
    if (!site_resolve(request->arena, &request->engine->site, base, name, &resolved))
        refuse_errno("cannot open %s", path_join(request->arena, base, name));
    Order order = {request, relative, &resolved};
    Needs needs = needs_of_view(request->view);
    const char *key = arena_printf(request->arena, "scan %d%d%d%d%d%d%d%d %s %zu %s %s",
                                   request->view->drop_optimizer, needs.master_weights, needs.merged_lora,
                                   needs.description, needs.any_model, needs.tensors_only, needs.tokenizer,
                                   needs.floats, needs.float_type ? needs.float_type->name : "",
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

/* `newest` is where the search from `root` ended. */
static _Noreturn void refuse_empty(Arena *arena, Folder *root, const Folder *newest)
{
    hf_refuse_passed_over(newest);
    peft_refuse_passed_over(newest);
    root->needs = (Needs){.merged_lora = true};
    const char *adapter = *newest->relative ? NULL : tree_newest(arena, root);
    if (adapter &&
        peft_is_adapter(folder_list(arena, root->site, path_join(arena, root->path, adapter), adapter)))
        peft_refuse_unmerged(path_join(arena, root->path, adapter));
    refuse("there is no checkpoint in %s; give a folder of shards such as mp_rank_00_model_states.pt, a "
           "folder of tags with `latest` or `latest_checkpointed_iteration.txt`, or a JSON descriptor",
           newest->path);
}

Scan tree_newest_scan(Request *request)
{
    const Site *site = &request->engine->site;
    Folder *root = folder_list(request->arena, site, site->root, "");
    root->needs = needs_of_view(request->view);
    const char *newest = tree_newest(request->arena, root);
    bool shows_root = *request->view->as && folder_is_trainers_run(root) &&
                      tree_scan(request, "").folder->checkpoints.count;
    Scan scan = tree_scan(request, newest && !shows_root ? newest : "");
    if (!scan.folder->checkpoints.count)
        refuse_empty(request->arena, root, scan.folder);
    return scan;
}

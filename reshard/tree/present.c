/* The virtual files that a view puts in one folder. */
#include "reshard/base/log.h"
#include "reshard/base/pattern.h"
#include "reshard/tree/planning.h"
#include "reshard/tree/tree.h"
#include "reshard/tree/unread.h"

typedef struct {
    const Request *request;
    const Folder *folder;
    const char *view_name;
} Order;

static void add_virtual(Arena *arena, Presentation *presentation, const char *path, const VirtualFile *file)
{
    const Virtual *earlier = map_get(&presentation->by_path, path);
    if (earlier && (!file || file->origin))
        return;
    if (earlier)
        refuse(
            "%s holds several checkpoints, and this view would call a file of each %s; put them in separate "
            "folders",
            presentation->folder->label, path);
    if (!path_is_above(path) && strchr(path, '/'))
        add_virtual(arena, presentation, path_parent(arena, path), NULL);
    Virtual *virtual = NEW(arena, Virtual);
    *virtual = (Virtual){.path = path, .file = file, .shard = presentation->shard_count};
    presentation->shard_count += file && file->rank;
    map_set(arena, &presentation->by_path, path, virtual);
    PUSH(arena, presentation->virtuals, virtual);
}

/* Some trainers rewrite a shared configuration at every save, which leaves each tag as it was. */
static uint64_t shards_version(const Folder *folder)
{
    uint64_t state[2] = {0};
    FOR_EACH(source, folder->sources) {
        if (pattern_match("*.(json|yml|yaml)", path_base(source_name(*source)), NULL))
            continue;
        state[1] = source_generation(*source);
        state[0] = hash_bytes(state, sizeof state);
    }
    return state[0];
}

static void *make_presentation(Arena *arena, void *context)
{
    const Order *order = context;
    const Engine *engine = order->request->engine;
    const char *root =
        engine->location_is_named ? path_join(arena, engine->location, order->view_name) : engine->location;
    const char *location = arena_strdup(arena, path_join(arena, root, order->folder->relative));

    Presentation *presentation = NEW(arena, Presentation);
    presentation->folder = order->folder;
    presentation->generation = folder_generation(order->folder);
    presentation->version = shards_version(order->folder);
    FOR_EACH(source, order->folder->sources)
        PUSH(arena, presentation->source_names, source_name(*source));
    Doubts doubts = {0};
    FOR_EACH(doubt, order->folder->doubts)
        doubts_add(arena, &doubts, "%s", *doubt);
    FOR_EACH(checkpoint, order->folder->checkpoints) {
        const Plan *plan = plan_make(arena, *checkpoint, order->request->view, location);
        PUSH(arena, presentation->plans, plan);
        FOR_EACH(file, plan->files)
            add_virtual(arena, presentation, file->path, file);
        FOR_EACH(notice, plan->notices)
            log_notice("%s", *notice);
        FOR_EACH(doubt, plan->doubts)
            doubts_add(arena, &doubts, "%s", *doubt);
    }
    unread_doubt(arena, order->folder, order->request->view,
                 presentation->plans.count ? presentation->plans.items[0] : NULL, &doubts);
    doubts_raise(&doubts, engine->site.options->source.strict);
    return presentation;
}

const Presentation *tree_present(Request *request, Scan scan)
{
    char name[VIEW_NAME_SIZE];
    view_name(request->view, name);
    Order order = {request, scan.folder, name};
    Item *item = memo_get(request->engine->memo, request->arena, scan.item, name, make_presentation, &order);
    Presentation *held = NEW(request->arena, Presentation);
    *held = *(const Presentation *)item_value(item);
    held->item = item;
    return held;
}

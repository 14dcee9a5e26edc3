/* The virtual files that a view puts in one folder. */
#include "reshard/base/log.h"
#include "reshard/base/pattern.h"
#include "reshard/descriptor/descriptor.h"
#include "reshard/recipe/read.h"
#include "reshard/tree/planning.h"
#include "reshard/tree/tree.h"
#include "reshard/tree/unread.h"

typedef struct {
    const Request *request;
    Scan scan;
    const char *view_name;
} Order;

const Neighbour *tree_rewritten(const Presentation *presentation, const VirtualFile *file)
{
    const Neighbour *origin = file->origin ? map_get(&presentation->folder->neighbours, file->origin) : NULL;
    return origin && origin->source ? origin : NULL;
}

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
    *virtual = (Virtual){path, file, &presentation->folder->access, .shard = presentation->shard_count,
                         .is_folder = !file};
    if (file) {
        const Neighbour *origin = tree_rewritten(presentation, file);
        virtual->access = origin ? &origin->access : virtual->access;
        virtual->rank = file->rank;
        virtual->is_tracker = file->is_tracker;
    }
    presentation->shard_count += file && file->rank;
    map_set(arena, &presentation->by_path, path, virtual);
    PUSH(arena, presentation->virtuals, virtual);
}

static void add_plan(Arena *arena, Presentation *presentation, const Checkpoint *checkpoint, const Plan *plan)
{
    const char *tag = *plan->view.as ? plan->model->family->target.tag : NULL;
    if (!presentation->reader) {
        presentation->reader = checkpoint->reader;
        presentation->saved_sizes = plan->source->sizes;
        presentation->sizes = plan->sizes;
        presentation->shards_in = tag ? tag : "";
        presentation->outdated = plan_outdated(arena, plan);
    }
    const Descriptor *descriptor = checkpoint->model.templates.descriptor;
    if (descriptor) {
        PUSH(arena, presentation->descriptors, descriptor->file);
        FOR_EACH(duplicate, descriptor->duplicates)
            PUSH(arena, presentation->descriptors, (*duplicate)->file);
    }
    PUSH(arena, presentation->plans, plan);
    FOR_EACH(file, plan->files)
        add_virtual(arena, presentation, file->path, file);
    stats.plans_made++;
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

typedef struct {
    Engine *engine;
    Item *scan;
    const char *view_name;
    const Presentation *presentation;
} Leaving;

static void leave_summary(void *context)
{
    const Leaving *leaving = context;
    scan_leave_summary(leaving->engine, leaving->scan, leaving->view_name, leaving->presentation);
}

static void *make_presentation(Arena *arena, void *context)
{
    const Order *order = context;
    Engine *engine = order->request->engine;
    const Folder *folder = order->scan.folder;
    const char *root =
        engine->location_is_named ? path_join(arena, engine->location, order->view_name) : engine->location;
    const char *location = arena_strdup(arena, path_join(arena, root, folder->relative));

    Presentation *presentation = NEW(arena, Presentation);
    presentation->folder = folder;
    presentation->generation = folder_generation(folder);
    presentation->version = shards_version(folder);
    FOR_EACH(source, folder->sources)
        PUSH(arena, presentation->source_names, source_name(*source));
    Doubts doubts = {0};
    FOR_EACH(doubt, folder->doubts)
        doubts_add(arena, &doubts, "%s", *doubt);
    FOR_EACH(checkpoint, folder->checkpoints) {
        const Plan *plan = plan_make(arena, *checkpoint, order->request->view, location);
        add_plan(arena, presentation, *checkpoint, plan);
        FOR_EACH(notice, plan->notices)
            log_notice("%s", *notice);
        FOR_EACH(doubt, plan->doubts)
            doubts_add(arena, &doubts, "%s", *doubt);
    }
    unread_doubt(arena, folder, order->request->view,
                 presentation->plans.count ? presentation->plans.items[0] : NULL, &doubts);
    doubts_raise(&doubts, engine->site.options->source.strict);
    if (presentation->reader) {
        Leaving leaving = {engine, order->scan.item, arena_strdup(arena, order->view_name), presentation};
        arena_defer(arena, leave_summary, arena_copy(arena, &leaving, sizeof leaving));
    }
    return presentation;
}

const Presentation *tree_present(Request *request, Scan scan)
{
    char name[VIEW_NAME_SIZE];
    view_name(request->view, name);
    Order order = {request, scan, name};
    Item *item = scan.summary ? scan.item
                              : memo_get(request->engine->memo, request->arena, scan.item, name,
                                         make_presentation, &order);
    Presentation *held =
        arena_copy(request->arena, scan.summary ? scan.summary : item_value(item), sizeof *held);
    held->item = item;
    return held;
}

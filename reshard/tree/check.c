/* What is checked before a mount or a command starts. */
#include "reshard/base/log.h"
#include "reshard/tree/planning.h"
#include "reshard/tree/tree.h"
#include "reshard/tree/unread.h"

static void announce(Arena *arena, const Checkpoint *checkpoint)
{
    if (checkpoint->reader->adapter) {
        log_notice(
            "%s is %s%s", checkpoint->folder->label, checkpoint->reader->adapter,
            checkpoint->folder->site->options->view.merged_lora ? "" : "; lora=merge adds it into its base");
        return;
    }
    Facts facts = model_facts(arena, &checkpoint->model);
    Buffer line = {0};
    buffer_printf(arena, &line, "%s is a %s checkpoint at %s", checkpoint->folder->label,
                  checkpoint->model.family->name, grid_text(arena, &checkpoint->model.sizes));
    const char *shown[] = {"qkv", "heads"};
    for (size_t i = 0; i < COUNT_OF(shown); i++)
        if (facts_get(&facts, shown[i]))
            buffer_printf(arena, &line, ", %s=%s", shown[i], value_text(arena, facts_get(&facts, shown[i])));
    if (checkpoint->optimizer)
        buffer_printf(arena, &line, ", with %s optimizer state", checkpoint->optimizer);
    log_notice("%s", line.items);
}

static void check_newest(Request *request, void *view)
{
    Scan scan = tree_newest_scan(request);
    FOR_EACH(checkpoint, scan.folder->checkpoints)
        announce(request->arena, *checkpoint);
    bool strict = request->engine->site.options->source.strict;
    if (!view) {
        doubts_raise(&scan.folder->doubts, strict);
        return;
    }
    PathEnd end = {.presentation = tree_present(request, scan)};
    tree_shown_in(request, tree_scan(request, ""));
    Doubts doubts = {0};
    unread_doubt_around(request->arena, scan.folder, end.presentation->plans.items[0], &doubts);
    doubts_raise(&doubts, strict);

    /* Laying out one file finds what only that can, and the first reader will want it. */
    FOR_EACH(virtual, end.presentation->virtuals)
        if (!end.virtual && (*virtual)->file && (*virtual)->file->rank)
            end.virtual = *virtual;
    if (end.virtual)
        tree_entry(request, &end);
}

bool engine_check(Engine *engine, const View *view, Error *error)
{
    return request_run(engine, view, check_newest, (void *)view, error);
}

typedef struct {
    int *sizes;
    size_t count;
} SizeList;

static void list_sizes(Request *request, void *context)
{
    SizeList *list = context;
    const Checkpoint *checkpoint = tree_newest_scan(request).folder->checkpoints.items[0];
    list->count = plan_valid_sizes(request->arena, checkpoint, request->view, list->sizes);
}

bool engine_sizes(Engine *engine, int sizes[MAX_RANKS], size_t *count, Error *error)
{
    SizeList list = {.count = 0};
    list.sizes = sizes;
    bool done = request_run(engine, NULL, list_sizes, &list, error);
    *count = list.count;
    return done;
}

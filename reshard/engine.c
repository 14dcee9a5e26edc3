#include "reshard/engine.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "reshard/base/log.h"
#include "reshard/family/pattern.h"
#include "reshard/tree/tree.h"

/* ---- Requests ---- */

typedef struct {
    Request request;
    void (*work)(Request *request, void *context);
    void *context;
} Call;

static void run_call(void *argument)
{
    Call *call = argument;
    call->work(&call->request, call->context);
}

bool request_run(Engine *engine, const View *view, void (*work)(Request *request, void *context),
                 void *context, Error *error)
{
    static const View weights_only = {.drop_optimizer = true};
    Call call = {{engine, arena_new(), view ? view : &weights_only}, work, context};
    if (!call.request.arena)
        return error_set(error, ENOMEM, "out of memory");
    bool done = attempt(run_call, &call, error);
    arena_free(call.request.arena);
    return done;
}

/* ---- Setting up ---- */

static const char *real_path(Arena *arena, const char *path)
{
    char real[PATH_MAX];
    if (!realpath(*path ? path : ".", real))
        refuse_errno("cannot open %s", path);
    return arena_strdup(arena, real);
}

static void open_site(Request *request, void *source)
{
    Engine *engine = request->engine;
    Arena *arena = engine->arena;
    Site *site = &engine->site;
    struct stat status;
    if (stat(source, &status))
        refuse_errno("cannot open %s", (const char *)source);
    if (!S_ISDIR(status.st_mode) && !pattern_match("*.json", source, NULL))
        refuse("%s is neither a folder nor a JSON descriptor; give the folder that holds the shards",
               (const char *)source);

    site->descriptor = S_ISDIR(status.st_mode) ? NULL : arena_strdup(arena, path_base(source));
    site->root = engine->location = real_path(arena, site->descriptor ? path_parent(arena, source) : source);
    char here[PATH_MAX];
    site->started_in = getcwd(here, sizeof here) ? arena_strdup(arena, here) : NULL;
    site->catalog = catalog_load(arena, site->options->source.rules, site->options->source.family);
    engine->memo = memo_new(arena);
}

Engine *engine_open(const char *source, const Options *options, Error *error)
{
    Engine *engine = calloc(1, sizeof *engine);
    if (engine)
        *engine = (Engine){.arena = arena_new(), .site.options = options};
    if (!engine || !engine->arena)
        error_set(error, ENOMEM, "out of memory");
    else if (request_run(engine, NULL, open_site, (void *)source, error))
        return engine;
    engine_close(engine);
    return NULL;
}

void engine_close(Engine *engine)
{
    if (engine)
        arena_free(engine->arena);
    free(engine);
}

void engine_tidy(Engine *engine)
{
    memo_tidy(engine->memo);
}

const char *engine_root(const Engine *engine)
{
    return engine->site.root;
}

static void exclude(Request *request, void *path)
{
    Engine *engine = request->engine;
    PUSH(engine->arena, engine->site.excluded, arena_strdup(engine->arena, path));
}

bool engine_exclude(Engine *engine, const char *path, Error *error)
{
    return request_run(engine, NULL, exclude, (void *)path, error);
}

static void locate(Request *request, void *folder)
{
    request->engine->location = arena_strdup(request->engine->arena, folder);
}

bool engine_locate(Engine *engine, const char *folder, bool named, Error *error)
{
    engine->location_is_named = named;
    return request_run(engine, NULL, locate, (void *)folder, error);
}

/* ---- The newest tag ---- */

static void announce(Arena *arena, const Checkpoint *checkpoint)
{
    Facts facts = checkpoint_facts(arena, checkpoint, checkpoint->family, &checkpoint->sizes);
    Buffer line = {0};
    buffer_printf(arena, &line, "%s is a %s checkpoint at %s", checkpoint->folder->label,
                  checkpoint->family->name, grid_text(arena, &checkpoint->sizes));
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
    if (!view)
        return;
    /* Laying out one file finds what only that can, and the first reader will want it. */
    Target target = {.presentation = tree_present(request, scan)};
    FOR_EACH(virtual, target.presentation->virtuals)
        if (!target.virtual && (*virtual)->file && (*virtual)->file->rank)
            target.virtual = *virtual;
    if (target.virtual)
        tree_entry(request, &target);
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

/* ---- Names ---- */

typedef struct {
    const char *path;
    void (*each)(void *context, const char *name, bool is_folder);
    void *context;
} Listing;

static void list_folder(Request *request, void *context)
{
    const Listing *listing = context;
    tree_list(request, listing->path, listing->each, listing->context);
}

bool engine_list(Engine *engine, const View *view, const char *path,
                 void (*each)(void *context, const char *name, bool is_folder), void *context, Error *error)
{
    return request_run(engine, view, list_folder, &(Listing){path, each, context}, error);
}

typedef struct {
    const char *path;
    Entry *entry;
} Lookup;

static void look_up(Request *request, void *context)
{
    Lookup *lookup = context;
    Target target = tree_resolve(request, lookup->path);
    lookup->entry = tree_entry(request, &target);
    entry_retain(lookup->entry);
}

Entry *engine_lookup(Engine *engine, const View *view, const char *path, Error *error)
{
    Lookup lookup = {path, NULL};
    request_run(engine, view, look_up, &lookup, error);
    return lookup.entry;
}

#include "reshard/tree/engine.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "reshard/base/path.h"
#include "reshard/base/pattern.h"
#include "reshard/layout/layout.h"
#include "reshard/store/site.h"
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
    Call call = {{engine, arena_new(), .view = view ? view : &weights_only}, work, context};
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
    const char *name = S_ISDIR(status.st_mode) ? NULL : arena_strdup(arena, path_base(source));
    if (name && !pattern_match("*.(json|pt|pth|bin|ckpt|tar|safetensors)", name, NULL))
        refuse("%s is neither a folder, a JSON descriptor nor a file of weights; give the folder that holds "
               "the shards",
               (const char *)source);
    if (name)
        *(pattern_match("*.json", name, NULL) ? &site->descriptor : &site->file) = name;
    site->root = engine->location = real_path(arena, name ? path_parent(arena, source) : source);
    char here[PATH_MAX];
    site->started_in = getcwd(here, sizeof here) ? arena_strdup(arena, here) : NULL;
    site->answers = &engine->answers;
    site->catalog = catalog_load(arena, site->options->source.rules, site->options->source.family);
    Doubts doubts = {0};
    layouts_doubt_rules(request->arena, site, &doubts);
    doubts_raise(&doubts, site->options->source.strict);
    engine->summaries = memo_new(arena, false);
    engine->memo = memo_new(arena, true);
}

Engine *engine_open(const char *source, const Options *options, Error *error)
{
    Engine *engine = calloc(1, sizeof *engine);
    if (engine)
        *engine = (Engine){
            .arena = arena_new(), .site.options = options, .answers.lock = PTHREAD_MUTEX_INITIALIZER};
    if (!engine || !engine->arena)
        error_set(error, ENOMEM, "out of memory");
    else if (request_run(engine, NULL, open_site, (void *)source, error))
        return engine;
    engine_close(engine);
    return NULL;
}

void engine_close(Engine *engine)
{
    if (!engine)
        return;
    engine->is_closing = true;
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

static void check_saved(Request *request, void *folder)
{
    tree_check_saved_sizes(request, folder);
}

bool engine_check_saved(Engine *engine, const View *view, const char *folder, Error *error)
{
    return request_run(engine, view, check_saved, (void *)folder, error);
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
    request->takes_summaries = true;
    tree_list(request, listing->path, listing->each, listing->context);
}

bool engine_list(Engine *engine, const View *view, const char *path,
                 void (*each)(void *context, const char *name, bool is_folder), void *context, Error *error)
{
    return request_run(engine, view, list_folder, &(Listing){path, each, context}, error);
}

typedef struct {
    const char *path;
    Entry *(*get)(Request *request, const PathEnd *end);
    Origin *origin; /* may be NULL */
    Entry *entry;
} Lookup;

static void look_up(Request *request, void *context)
{
    Lookup *lookup = context;
    PathEnd end = tree_resolve(request, lookup->path);
    if (lookup->origin)
        tree_origin(request, &end, lookup->origin);
    lookup->entry = lookup->get(request, &end);
    if (lookup->entry)
        entry_retain(lookup->entry);
}

Entry *engine_trace(Engine *engine, const View *view, const char *path, Origin *origin, Error *error)
{
    Lookup lookup = {path, tree_entry, origin, NULL};
    request_run(engine, view, look_up, &lookup, error);
    return lookup.entry;
}

Entry *engine_lookup(Engine *engine, const View *view, const char *path, Error *error)
{
    return engine_trace(engine, view, path, NULL, error);
}

static void look_up_briefly(Request *request, void *context)
{
    const Lookup *lookup = context;
    request->takes_summaries = true;
    look_up(request, context);
    request->takes_summaries = false;
    if (!lookup->entry)
        look_up(request, context);
}

Entry *engine_stat(Engine *engine, const View *view, const char *path, Origin *origin, Error *error)
{
    Lookup lookup = {path, tree_stat, origin, NULL};
    request_run(engine, view, look_up_briefly, &lookup, error);
    return lookup.entry;
}

typedef struct {
    int rank, ranks;
    void (*each)(void *context, const Entry *entry);
    void *context;
} RankSearch;

static void find_files_of_rank(Request *request, void *context)
{
    const RankSearch *search = context;
    const Presentation *presentation = tree_present(request, tree_newest_scan(request));
    FOR_EACH(virtual, presentation->virtuals)
        if ((*virtual)->file && file_is_loaded_by((*virtual)->file, search->rank, search->ranks))
            search->each(search->context,
                         tree_entry(request, &(PathEnd){.presentation = presentation, .virtual = *virtual}));
}

bool engine_files_of_rank(Engine *engine, const View *view, int rank, int ranks,
                          void (*each)(void *context, const Entry *entry), void *context, Error *error)
{
    return request_run(engine, view, find_files_of_rank, &(RankSearch){rank, ranks, each, context}, error);
}

typedef struct {
    const char *path;
    Fingerprint *fingerprint;
} Sampling;

static void take_fingerprint(Request *request, void *context)
{
    const Sampling *sampling = context;
    tree_fingerprint(request, sampling->path, sampling->fingerprint);
}

bool engine_fingerprint(Engine *engine, const View *view, const char *path, Fingerprint *fingerprint,
                        Error *error)
{
    return request_run(engine, view, take_fingerprint, &(Sampling){path, fingerprint}, error);
}

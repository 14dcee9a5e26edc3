/* The inside of the engine: walking the source tree, and presenting its folders under a view.
 *
 * Three kinds of item are remembered, each holding the one before: the Scan of a folder, its Presentation
 * under a view, and a laid-out file. When a folder changes its scan is forgotten, and all that hangs from it.
 *
 * A presentation that is dropped leaves a summary: the names, sizes and times that it showed, with no plan
 * and no open file. While the folder stays as it is, that answers `readdir` and `stat`.
 */
#pragma once

#include <pthread.h>

#include "reshard/base/clock.h"
#include "reshard/base/memo.h"
#include "reshard/model/checkpoint.h"
#include "reshard/plan/target_files.h"
#include "reshard/store/names.h"
#include "reshard/tree/engine.h"

/* Recent results of searching the whole source, which each of its folders may ask for. */
typedef struct Answers {
    pthread_mutex_t lock;
    struct Answer {
        bool found;
        int64_t until;           /* in clock_milliseconds() */
        struct timespec changed; /* the root's own time, before the search */
    } known, other_kind;
} Answers;

/* For so long, what is costly to check is taken to be unchanged. */
enum { TRUST_MILLISECONDS = 1000 };

struct Engine {
    Arena *arena;
    Site site;
    Memo *memo;
    Memo *summaries;
    Answers answers;
    const char *location;
    bool location_is_named;
    bool is_closing;
};

/* One call of the engine. What it gets from the functions below lasts as long as its arena. */
typedef struct {
    Engine *engine;
    Arena *arena;
    const View *view;
    bool takes_summaries; /* in place of scans and presentations; for `readdir` and `stat`, which may lag */
} Request;

/* Runs `work` with a new request. A NULL view is the source's own, without the optimizer. */
bool request_run(Engine *engine, const View *view, void (*work)(Request *request, void *context),
                 void *context, Error *error);

/* Keeps the newest tag of a large folder; see scan_newest_tag(). */
typedef struct Newest Newest;
Newest *newest_new(Arena *arena);

typedef struct {
    Item *item;
    const Folder *folder;
    const struct Presentation *summary; /* NULL unless it is one; then `folder` is a closed copy */
    Newest *newest;                     /* or NULL */
} Scan;

/* The current scan of a folder, by its path from the root. */
Scan tree_scan(Request *request, const char *relative);

/* The scan of a name in a scanned folder. */
Scan tree_descend(Request *request, Scan parent, const char *name);

/* Makes the summary of a presentation of the scan, under the view of this name, unless the scan is out of
 * date. */
void scan_leave_summary(Engine *engine, Item *scan, const char *view,
                        const struct Presentation *presentation);

/* Checks every file of the scan, and forgets it if one has changed. With hundreds of files, once a second. */
bool scan_is_current_to_open(Item *scan);

/* The path, from `folder`, of the checkpoint that a job pointed at it would load: the one its tracker names,
 * else its own (""), else the last in its subfolders. NULL if there is none. */
const char *tree_newest(Arena *arena, const Folder *folder);

/* Sets what the view needs of a folder that is about to be read. A model that no family knows passes through
 * as plain files, unless the view changes its weights or the source holds nothing else. */
void tree_set_needs(Folder *folder, const View *view);

/* As tree_newest(), searching no deeper than the folder's own subfolders. */
const char *tree_newest_child(Arena *arena, const Folder *folder);

/* The same, but never a model that lies inside another, as a draft or a vision tower does. */
const char *tree_newest_tag(Arena *arena, const Folder *folder);

/* tree_newest_tag() of a scan; refuses a step with several models. In a large folder, a request that takes
 * summaries gets an answer of up to a second ago. */
const char *scan_newest_tag(const Request *request, Scan scan);

/* The tag that the folder's tracker names, or NULL if it has none. Refuses if there is no such tag. */
const char *tree_tracked_tag(Arena *arena, const Folder *folder);

/* Says why a source has no checkpoint. `newest` is the folder in which the search from `root` ended. */
_Noreturn void tree_refuse_empty(Arena *arena, Folder *root, const Folder *newest);

/* The scan of the root's newest checkpoint; refuses if there is none. */
Scan tree_newest_scan(Request *request);

/* What a view puts in a folder. */
typedef struct {
    const char *path;
    const VirtualFile *file;   /* NULL for a folder, and in a summary */
    const struct stat *access; /* its owner, mode and times */
    const char *rank;
    size_t shard; /* how many shards come before it */
    bool is_folder, is_tracker;

    /* Noted when the file is first laid out, so that `stat` never needs that again. */
    _Atomic uint64_t size;
    _Atomic uint64_t fingerprint;
    atomic_bool is_measured;
} Virtual;

typedef struct Presentation {
    Item *item;
    const Folder *folder;
    VECTOR(const Plan *) plans; /* none in a summary */
    VECTOR(const Virtual *) virtuals;
    Map by_path;
    size_t shard_count;

    /* Of the first plan. */
    const Reader *reader; /* NULL if there is none */
    Grid saved_sizes, sizes;
    const char *shards_in; /* the subfolder that as= puts them in, or "" */
    Outdated outdated;
    Strings descriptors; /* of any plan, by their paths from the folder */

    /* Of the folder, and the same for each file. */
    Strings source_names; /* none in a summary */
    uint64_t generation;
    uint64_t version; /* of its shards alone */
} Presentation;

const Presentation *tree_present(Request *request, Scan scan);

/* The source file that a virtual one is a rewritten copy of, or NULL. */
const Neighbour *tree_rewritten(const Presentation *presentation, const VirtualFile *file);

/* A copy that needs neither its plans nor its scan. */
const Presentation *presentation_summary(Arena *arena, const Presentation *presentation);

/* What a view shows in a folder: its own presentation or, under as=, that of its newest tag. */
const Presentation *tree_shown_in(Request *request, Scan scan);

/* The files of random state that a view has in place of a folder's own. */
typedef struct {
    Strings names;
    Map sources;  /* the Name in the folder, by each of those */
    Map replaced; /* by the names that they replace */
} RngFiles;

RngFiles tree_rng_files(Request *request, Scan scan);
bool is_rng_name(const char *name);

/* Where a path of a view leads: to something virtual, or to a name in a source folder. */
typedef struct {
    const Presentation *presentation;
    const Virtual *virtual;
    Scan scan;
    const Name *name; /* NULL for the root */
} PathEnd;

/* Refuses with ENOENT if it leads nowhere. */
PathEnd tree_resolve(Request *request, const char *path);

/* Makes `end` virtual if a checkpoint in a subfolder rewrites its file. `above` is the scan of the
 * folder that holds that file's, or has no folder. */
void tree_find_stand_in(Request *request, PathEnd *end, Scan above);

void tree_list(Request *request, const char *path,
               void (*each)(void *context, const char *name, bool is_folder), void *context);

Entry *tree_entry(Request *request, const PathEnd *end);
/* The same, but perhaps without its content and sources. NULL if a summary has no size for the file. */
Entry *tree_stat(Request *request, const PathEnd *end);

/* See engine_trace(), engine_fingerprint() and engine_check_saved(). */
void tree_origin(const Request *request, const PathEnd *end, Origin *origin);
void tree_fingerprint(Request *request, const char *path, Fingerprint *fingerprint);
void tree_check_saved_sizes(Request *request, const char *folder);

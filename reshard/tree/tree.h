/* The inside of the engine: walking the source tree, and presenting its folders under a view.
 *
 * Three kinds of item are remembered, each holding the one before: the Scan of a folder, its Presentation
 * under a view, and a laid-out file. When a folder changes its scan is forgotten, and all that hangs from it.
 */
#pragma once

#include "reshard/engine.h"
#include "reshard/tree/memo.h"
#include "reshard/view/plan.h"

struct Engine {
    Arena *arena;
    Site site;
    Memo *memo;
    const char *location;
    bool location_is_named;
};

/* One call of the engine. What it gets from the functions below lasts as long as its arena. */
typedef struct {
    Engine *engine;
    Arena *arena;
    const View *view;
} Request;

/* Runs `work` with a new request. A NULL view is the source's own, without the optimizer. */
bool request_run(Engine *engine, const View *view, void (*work)(Request *request, void *context),
                 void *context, Error *error);

typedef struct {
    Item *item;
    const Folder *folder;
} Scan;

/* The current scan of a folder, by its path from the root. */
Scan tree_scan(Request *request, const char *relative);

/* The scan of a name in a scanned folder. */
Scan tree_descend(Request *request, Scan parent, const char *name);

/* Checks every file of the scan, and forgets it if one has changed. */
bool scan_is_current(Item *scan);

/* The path, from `folder`, of the checkpoint that a job pointed at it would load: the one its tracker names,
 * else its own (""), else the last in its subfolders. NULL if there is none. */
const char *tree_newest(Arena *arena, const Folder *folder);

/* The same, searching no deeper than the folder's own subfolders. */
const char *tree_newest_child(Arena *arena, const Folder *folder);
bool is_tracker_name(const char *name);

/* The scan of the root's newest checkpoint; refuses if there is none. */
Scan tree_newest_scan(Request *request);

/* What a view puts in a folder. */
typedef struct {
    const char *path;
    const VirtualFile *file; /* NULL for a folder that holds virtual files */
} Virtual;

typedef struct {
    Item *item;
    const Folder *folder;
    VECTOR(const Plan *) plans;
    VECTOR(const Virtual *) virtuals;
    Map by_path;
} Presentation;

const Presentation *tree_present(Request *request, Scan scan);

/* Where a path of a view leads: to something virtual, or to a name in a source folder. */
typedef struct {
    const Presentation *presentation;
    const Virtual *virtual;
    Scan scan;
    const Name *name; /* NULL for the root */
} Target;

/* Refuses with ENOENT if it leads nowhere. */
Target tree_resolve(Request *request, const char *path);

void tree_list(Request *request, const char *path,
               void (*each)(void *context, const char *name, bool is_folder), void *context);

Entry *tree_entry(Request *request, const Target *target);

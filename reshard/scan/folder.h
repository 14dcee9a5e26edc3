/* One scan of one source folder: its names, and every file that was opened to understand it.
 * Once scanned it is immutable, and holds those files open.
 */
#pragma once

#include "reshard/model/model.h"
#include "reshard/scan/site.h"

typedef enum {
    NAME_FILE,
    NAME_FOLDER,
    NAME_UNUSABLE, /* a link that leads nowhere or back up, a device, a pipe: in no view */
} NameKind;

typedef struct {
    const char *name;
    NameKind kind;
    bool claimed; /* part of a checkpoint, and so in no view */
} Name;

typedef struct Checkpoint Checkpoint;

typedef struct Folder {
    Arena *arena;
    const Site *site;
    const char *path;     /* absolute, with no links */
    const char *relative; /* to the root, as a view spells it */
    const char *label;    /* for messages: "release/" */
    bool with_optimizer;  /* whether optimizer state is wanted */

    VECTOR(Name) names; /* in natural order */
    Map by_name;
    VECTOR(Checkpoint *) checkpoints;
    struct stat access; /* of its shards together; see access.h */
    Map neighbours;     /* a Neighbour by relative path */

    /* What must stay as it is for the scan to be current. */
    uint64_t listing;
    VECTOR(Source *) sources;
    Strings absent;
    VECTOR(const struct Folder *) listings; /* of other folders that it read */
} Folder;

/* Lists the folder, and no more. */
Folder *folder_list(Arena *arena, const Site *site, const char *path, const char *relative);

Name *folder_name(const Folder *folder, const char *name); /* NULL if absent */

/* Keeps a name out of every view. A path into a subfolder claims all of that. */
void folder_claim(Folder *folder, const char *path);

/* Opens and claims a file of a checkpoint, by a path that is absolute or relative to the folder. */
Source *folder_open_source(Folder *folder, const char *path);

/* Opens and parses one torch.save file a rank. */
ShardSet *folder_open_shards(Folder *folder, const char *const *paths, int ranks);

/* Looks at a file that need not be there, such as "../config.json", and parses it if it is JSON. */
const Neighbour *folder_neighbour(Folder *folder, const char *path);

/* Whether a new scan would find the same. Thread-safe. */
bool folder_is_current(const Folder *folder);

/* The same for any two scans that found the same. */
uint64_t folder_generation(const Folder *folder);
uint64_t source_generation(const Source *source);

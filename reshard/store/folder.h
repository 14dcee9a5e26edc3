/* One scan of one source folder: its names, and every file that was opened to understand it.
 * Once scanned it is immutable, and holds those files open.
 */
#pragma once

#include "reshard/base/doubts.h"
#include "reshard/store/shards.h"
#include "reshard/store/site.h"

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

/* A folder on the path to a source file, and the access_hash() of its rights at the time of the scan. */
typedef struct {
    const char *path;
    uint64_t access;
} Gate;

/* What a view needs of a scan, beside `with_optimizer`. Views that need the same share one. */
typedef struct {
    bool master_weights; /* in place of the model's own */
    bool merged_lora;
    bool description;        /* see model/description.h; or a run_config.yaml */
    bool any_model;          /* whole weights that no family knows are a checkpoint, and not plain files */
    bool tensors_only;       /* the entries of a state dict that are no tensors will be left out */
    bool tokenizer;          /* its files go into the view's own */
    bool floats;             /* in place of a Hugging Face folder's codes and scales */
    const DType *float_type; /* of those; NULL for the one that config.json names */
} Needs;

typedef struct Checkpoint Checkpoint;

typedef struct Folder {
    Arena *arena;
    const Site *site;
    const char *path;     /* absolute, with no links */
    const char *relative; /* to the root, as a view spells it */
    const char *label;    /* for messages: "release/" */
    Needs needs;
    bool with_optimizer;        /* whether optimizer state is wanted */
    bool cannot_keep_optimizer; /* set by a reader as it refuses state that is sound, but that no view can
                                   keep */

    VECTOR(Name) names; /* in natural order */
    Map by_name;
    VECTOR(Checkpoint *) checkpoints;
    struct stat access;                   /* of its shards together; see access.h */
    VECTOR(Resolved) read_early;          /* files to merge into that once a shard has given it an owner */
    Map neighbours;                       /* a Neighbour by relative path */
    Doubts doubts;                        /* that every view of it raises */
    struct DescriptorSearch *descriptors; /* see descriptor.h */
    Map opened_early;                     /* a Source ** by relative path; see lookahead.h */
    Map parsed_counts;                    /* how many files of each kind of name have been parsed; likewise */

    /* What must stay as it is for the scan to be current. */
    uint64_t listing;
    VECTOR(Source *) sources;
    VECTOR(SourceMark) marks; /* in place of `sources`, in a copy made by folder_closed() */
    VECTOR(Gate) gates;
    Map gate_paths;
    Strings absent;
    VECTOR(const struct Folder *) listings; /* of other folders that it read */
} Folder;

/* Lists the folder, and no more. */
Folder *folder_list(Arena *arena, const Site *site, const char *path, const char *relative);

/* Whether it has the checkpoint-N subfolders of transformers' Trainer. */
bool folder_is_trainers_run(const Folder *folder);

/* Makes a scan depend on every file that another has read, and limits its access to the other's. `way` is
 * the path that led to the other folder. Both are in one arena. */
void folder_adopt(Folder *folder, const Folder *other, const Resolved *way);

Name *folder_name(const Folder *folder, const char *name); /* NULL if absent */

/* Keeps a name out of every view. A path into a subfolder claims all of that. */
void folder_claim(Folder *folder, const char *path);

/* As site_resolve(). If the path leads nowhere, the scan stays current only while that is so. */
bool folder_resolve(Folder *folder, const char *path, Resolved *resolved);

/* Opens and claims a file of a checkpoint, by a path that is absolute or relative to the folder. */
Source *folder_open_source(Folder *folder, const char *path);

/* Limits access to the virtual files to those who may read a file whose content may end up in them. */
void folder_merge_access(Folder *folder, const Resolved *file);

/* Keeps the scan current only while this file, and the rights to the folders on its way, stay as they are. */
void folder_depend_on(Folder *folder, Source *source, const Resolved *resolved);

/* Opens a file that `path` was found to lead to, and depends on it. */
Source *folder_open_resolved(Folder *folder, const char *path, const Resolved *resolved);

/* Opens and parses one torch.save file a rank. */
ShardSet *folder_open_shards(Folder *folder, const char *const *paths, int ranks);

/* Looks at a file that need not be there, such as "../config.json", and parses it if it is JSON. */
const Neighbour *folder_neighbour(Folder *folder, const char *path);

/* Whether a new scan would find the same. Thread-safe. */
bool folder_is_current(const Folder *folder);

/* A number that is equal for any two scans that found the same files. */
uint64_t folder_generation(const Folder *folder);

/* A copy that holds no file open, and still says whether it is current. It has the names, but no
 * checkpoints and no neighbours. */
const Folder *folder_closed(Arena *arena, const Folder *folder);

/* DeepSpeed's JSON descriptors:
 *
 *     {"type": "Megatron", "version": 2.0, "checkpoints": [one path a rank]}
 *     {"type": "bloom", "checkpoints": [files of whole tensors]}
 *     {"type": "ds_model", "tp_size": 2, "checkpoints": {"non_tp": [likewise], "tp": [parts of ranks]}}
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

typedef struct Descriptor Descriptor;

struct Descriptor {
    const char *file; /* relative to the shards' folder */
    const Object *json;
    bool is_inference; /* of type "bloom" or "ds_model" */
    int ranks;
    Strings shards; /* in the order listed, ranks first; relative to that folder, or absolute */
    Strings whole;  /* likewise, the files that are not cut */

    VECTOR(const Descriptor *) duplicates; /* further files that describe the same checkpoint */
};

/* ---- Finding ---- */

/* The descriptor that is the source, or else one that lists files of this folder. It may lie in the folder or
 * in any above it within the source; failing that, up to two folders above it outside the source. NULL if
 * there is none. Of several, the first has the others as duplicates; refuses if they disagree. */
const Descriptor *descriptor_find(Folder *folder);

/* Once the folder's checkpoints are read: refuses, or adds a doubt, for each file that is or may be a
 * descriptor of theirs and was not used. */
void descriptor_check(Folder *folder);

/* If `name` in the folder is a descriptor of shards further down, the path of their folder; else NULL. */
const char *descriptor_subfolder(Arena *arena, const Folder *folder, const char *name);

/* ---- Reading and rewriting ---- */

/* The absolute path of the first file that a descriptor in the folder `home` lists. It may not exist. */
const char *descriptor_first_shard(Arena *arena, const Site *site, const char *home, const Object *json);

/* Reads `file`, which lies in `home`, as the folder's first descriptor or as a duplicate of that. */
void descriptor_add(Folder *folder, Descriptor **first, const char *home, const char *file);

/* Adds the model's descriptor and its duplicates to a view whose files have these absolute paths. */
void descriptor_add_files(Plan *plan, const Strings *shards, const Strings *whole);

/* DeepSpeed's JSON descriptors:
 *
 *     {"type": "Megatron", "version": 2.0, "checkpoints": [one path a rank]}
 *     {"type": "bloom", "checkpoints": [files of whole tensors]}
 *     {"type": "ds_model", "tp_size": 2, "checkpoints": {"non_tp": [likewise], "tp": [parts of ranks]}}
 */
#pragma once

#include "reshard/scan/checkpoint.h"

struct Descriptor {
    const char *file; /* relative to the shards' folder */
    const Object *json;
    bool is_inference; /* of type "bloom" or "ds_model" */
    int ranks;
    Strings shards; /* in the order listed, ranks first; relative to that folder, or absolute */
    Strings whole;  /* likewise, the files that are not cut */

    VECTOR(const Descriptor *) twins; /* further files that describe the same checkpoint */
};

/* The descriptor that is the source, or else one in this folder or the one above that lists files of this
 * folder. NULL if there is none. Of several, the first has the others as twins; refuses if they disagree. */
const Descriptor *descriptor_find(Folder *folder);

/* If `name` in the folder is a descriptor of shards in a subfolder, that subfolder's name; else NULL. */
const char *descriptor_subfolder(Arena *arena, const Folder *folder, const char *name);

/* The descriptor of a view whose files have these absolute paths. `whole` may be NULL for "Megatron". */
Object *descriptor_rewrite(Arena *arena, const Descriptor *descriptor, const Strings *shards,
                           const Strings *whole, int mp);

/* A twin's copy for the same view, given the first descriptor as `rewritten` for it. */
Object *descriptor_rewrite_twin(Arena *arena, const Descriptor *twin, const Object *rewritten, int mp);

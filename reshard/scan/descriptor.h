/* DeepSpeed's JSON descriptors: {"type": "Megatron", "version": 2.0, "checkpoints": [one path a rank]}. */
#pragma once

#include "reshard/scan/checkpoint.h"

struct Descriptor {
    const char *file; /* relative to the shards' folder */
    const Object *json;
    Strings shards; /* in the order listed; relative to that folder, or absolute */
};

/* The descriptor that is the source, or else one in this folder or the one above that lists files of this
 * folder. NULL if there is none. */
const Descriptor *descriptor_find(Folder *folder);

/* If `name` in the folder is a descriptor of shards in a subfolder, that subfolder's name; else NULL. */
const char *descriptor_subfolder(Arena *arena, const Folder *folder, const char *name);

/* The descriptor of a view whose shards have these absolute paths. */
Object *descriptor_rewrite(Arena *arena, const Descriptor *descriptor, const Strings *shards, int mp);

/* The files of a view that is a distributed checkpoint: `__N_0.distcp`, each a run of archives, and the
 * `.metadata` that locates them. An archive's length follows from a type and a shape, so `.metadata` is made
 * without laying out the other files.
 */
#pragma once

#include "reshard/plan/plan.h"

enum { MAX_STACKS = 2 };

/* What a value is called: an entry, or one item of an entry that is a stack. */
typedef struct {
    const char *name;
    int axes; /* of the stack */
    int64_t index[MAX_STACKS];
} EntryName;

typedef struct Archives Archives;

Archives *archives_begin(Plan *plan);

/* Adds a value under `name` and, unless that is NULL, under `alias` too; it is stored once. The names need
 * not last. A stack must get all its items, of one type and shape. No chunk spans two of its `sections`,
 * which are equal runs of rows. */
void archives_add_tensor(Archives *archives, const EntryName *name, const EntryName *alias,
                         const Logical *tensor, int64_t sections);

/* The same for what Megatron calls a ShardedObject. One object may be added under many names. */
void archives_add_object(Archives *archives, const EntryName *name, const EntryName *alias, Object *object);

/* Adds the files to the plan. */
void archives_finish(Archives *archives);

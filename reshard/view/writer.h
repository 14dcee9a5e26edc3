/* Composing one virtual shard. It starts as a copy of the source shard in whose data the rank's own starts,
 * so every object that ckptfs does not understand comes along; then the weights are put in afresh.
 */
#pragma once

#include "reshard/view/quantize.h"

typedef struct {
    Arena *arena;
    const Plan *plan;
    int rank; /* tensor-parallel */
    Document document;

    Map copies;   /* of the source's objects, by address */
    Map storages; /* by the address of the param that owns each */
    GroupScales scales;
} Writer;

/* Copies a shard of `set`, with its tensors outside the model settled and its optimizer keys set to None. */
Writer *writer_begin(Arena *arena, const Plan *plan, const ShardSet *set, int rank);

/* Empties and returns the dict of weights at `path`; NULL means the document itself. */
Object *writer_weights(Writer *writer, const char *path);

/* Puts the rank's piece of `param` in `weights`, nested as in the source. `key` replaces its own unless NULL.
 */
void writer_put(Writer *writer, Object *weights, const Param *param, const char *key);

/* Rewrites the fields that name a size, and lays out the file. */
const Recipe *writer_finish(Writer *writer);

/* The `build` of a file that is just a state dict: that of the ShardSet which is its subject. */
const Recipe *writer_build_bare(Arena *arena, const VirtualFile *file);

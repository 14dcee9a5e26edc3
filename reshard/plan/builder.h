/* Composing one virtual shard. It starts as a copy of the source shard in whose data the rank's own starts,
 * so every object that ckptfs does not understand comes along; then the weights are put in afresh.
 */
#pragma once

#include "reshard/plan/quantize.h"

/* The rank's piece of one tensor. */
typedef struct {
    Object *storage;
    const Shape *shape;
} OwnPiece;

typedef struct {
    Arena *arena;
    Arena *objects; /* cleared once the file is laid out; no recipe may lie in it */
    const Plan *plan;
    int rank;        /* tensor-parallel */
    int source_rank; /* whose shard is the template */
    Graph graph;

    Map copies; /* of the source's objects, by address */
    Map pieces; /* by the address of the param that owns each */
    GroupScales scales;
} Builder;

/* Copies a shard of `set`, with its tensors outside the model settled and its optimizer keys set to None. */
Builder *builder_begin(Arena *arena, const Plan *plan, const ShardSet *set, int rank);

/* The copy of a dict or list of the template. */
Object *builder_copy_of(const Builder *builder, const Object *original);

/* Empties and returns the dict of weights at `path`; NULL means the template itself. */
Object *builder_weights(Builder *builder, const char *path);

/* Puts the rank's piece of `param` in `weights`, nested as in the source, under `key` or else its own. */
void builder_put(Builder *builder, Object *weights, const Param *param, const char *key);

/* Rewrites the fields that name a size, and lays out the file. */
const Recipe *builder_finish(Builder *builder);

/* The `build` of a file that is just a state dict: that of the ShardSet which is its subject. */
const Recipe *builder_build_bare(Arena *arena, const VirtualFile *file);

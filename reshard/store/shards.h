/* The parsed files of a checkpoint. */
#pragma once

#include "reshard/format/torch.h"

typedef struct Param Param;
typedef VECTOR(Param *) Params;

typedef struct {
    const char *file; /* relative to its folder */
    Source *source;   /* NULL for a template that is built in memory */
    Graph graph;
} Shard;

/* Files that differ only in their tensor-parallel rank. */
typedef struct {
    Shard *shards;
    const char **names; /* each shard's, for messages */
    int ranks;
    Params params;               /* those read from them, in order */
    Map weights;                 /* every rank's dicts of weights, by address */
    VECTOR(struct Extra) extras; /* see model/extras.h */
    bool keeps_optimizer; /* the templates' optimizer keys hold no tensor, so a view need not clear them */
} ShardSet;

/* A set of one template that torch did not save. `name` is for messages. */
ShardSet *shard_set_of(Arena *arena, Object *root, const char *name);

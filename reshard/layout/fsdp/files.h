/* What the reader of FSDP's rank files keeps for the writer. */
#pragma once

#include "reshard/format/dtensor/dtensor.h"
#include "reshard/layout/fsdp/fsdp.h"
#include "reshard/optimizer/verdict.h"

#define FSDP_CONFIG "fsdp_config.json"

typedef enum { FILES_MODEL, FILES_OPTIMIZER, FILES_EXTRA, FILE_KINDS } FileKind;

/* A value in the dicts of a file. */
typedef struct Leaf {
    const char *name;        /* its keys, joined by dots */
    Object *stored;          /* what rank 0 pickled */
    const Logical *whole;    /* NULL if it is no tensor */
    const struct Leaf *tied; /* the first leaf that is the same tensor on every rank, or NULL */
} Leaf;

typedef VECTOR(Leaf) Leaves;

/* All ranks' files of one kind. */
typedef struct {
    FileKind kind;
    const char *pattern; /* of their names */
    bool is_listed;      /* whether the folder has any */
    int ranks;
    Source **sources;    /* by rank; NULL unless they are wanted, and all there */
    const char *problem; /* which one is missing, or NULL */
    Graph graph;         /* rank 0's, from which every file of a view starts */
    Leaves leaves;
} RankFiles;

typedef struct {
    RankFiles files[FILE_KINDS];
    const Neighbour *config;
    Verdict verdict; /* on cutting the optimizer's state; after a refusal its leaves may not be joined */
} FsdpFiles;

/* ---- names.c ---- */

const char *fsdp_file_name(Arena *arena, const RankFiles *files, int rank, int ranks);

/* Whether the folder lists any rank's model file. */
bool fsdp_is_in(const Folder *folder);

/* Claims the rank files and opens them, the optimizer's only if the folder wants it. Refuses files of several
 * world sizes. */
void fsdp_open(Folder *folder, FsdpFiles *saved);

/* ---- join.c ---- */

/* Parses rank 0's file, and lists its leaves. */
void fsdp_list(Arena *arena, RankFiles *files);

/* Parses the other files, and makes the leaves whole. Refuses files that do not belong together. */
void fsdp_join(Arena *arena, RankFiles *files, Replicas replicas);

_Noreturn void fsdp_refuse_mixed(const RankFiles *files, const char *name, int rank);

/* ---- optimizer.c ---- */

/* Joins the optimizer's state and puts it on the model's params, or sets the model's `optimizer_problem`. */
void fsdp_read_optimizer(Checkpoint *checkpoint, FsdpFiles *saved);

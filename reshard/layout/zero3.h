/* Within the layout of ZeRO 3. */
#pragma once

#include "reshard/optimizer/optimizer.h"

/* The model files of one data-parallel rank. */
typedef struct {
    ShardSet *set;
    const Model *model; /* NULL while they are not parsed */
} DataRank;

/* A checkpoint's state. */
typedef struct {
    DataRank *ranks;
    bool *is_partitioned; /* by the index of a param */
    const StageState *optimizer;
} Zero3;

/* ---- zero3_ranks.c ---- */

const char *zero3_file_name(Arena *arena, int dp, int rank);

/* Opens and parses a rank's files, unless that is done. The first rank's make the checkpoint's model. */
const DataRank *zero3_parse(Checkpoint *checkpoint, int dp);

/* Join what every rank holds whole: the first before checkpoint_lift(), the second after it. */
void zero3_join_buffers(Checkpoint *checkpoint);
void zero3_join_rest(Checkpoint *checkpoint);

/* A rank's files, with at least that of the tensor-parallel `rank` parsed and checked. For any thread. */
const ShardSet *zero3_files_for(Arena *arena, const Checkpoint *checkpoint, int dp, int rank);

/* DeepSpeed's ZeRO 3: one model file for each data- and tensor-parallel rank, in which every parameter is
 * empty. Trained weights exist only as master weights in the optimizer's files, frozen ones as fragments. */
#pragma once

#include "reshard/layout/zero/zero.h"

extern const Reader zero3_reader;
extern const Writer zero3_writer;

/* ---- Within the layout ---- */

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

const char *zero3_file_name(Arena *arena, int dp, int rank);

/* Opens and parses a rank's files, unless that is done. The first rank's make the checkpoint's model. */
const DataRank *zero3_parse(Checkpoint *checkpoint, int dp);

/* Join the data-parallel ranks' replicas: buffers before checkpoint_join(), and the tensors outside the model
 * after it. */
void zero3_join_buffers(Checkpoint *checkpoint);
void zero3_join_rest(Checkpoint *checkpoint);

/* A rank's files, with at least that of the tensor-parallel `rank` parsed and checked. For any thread. */
const ShardSet *zero3_files_for(Arena *arena, const Model *model, int dp, int rank);

/* The reader's `check_deferred`: zero3_files_for() of every rank. */
Strings zero3_check_deferred(Arena *arena, const Checkpoint *checkpoint);

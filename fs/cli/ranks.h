/* Dividing work among the processes of a launcher, with no coordinator. */
#pragma once

#include "fs/cli/walk.h"

typedef struct {
    int rank;
    int size;
} Ranks;

/* This process's place under torchrun, Open MPI or srun; rank 0 of 1 under none. */
bool ranks_from_environment(Ranks *ranks, Error *error);

/* Gives each file to one of `size` ranks, evenly by bytes, and in the same way in every process. A shard
 * that is shown twice goes to one rank. */
bool ranks_divide(Walk *walk, int size, Error *error);

/* Runs jobs on one GPU. A `reason` is a static string. Without CUDA, absent.c stands in and nothing opens. */
#pragma once

#include "kernels/job.h"

typedef struct Gpu Gpu;

extern const bool gpu_is_built;

/* Whether a driver is installed. Does not initialize CUDA, so a fork may follow. */
bool gpu_has_driver(const char **reason);

/* Creates the context and takes all the memory that jobs will need. Returns NULL on failure. */
Gpu *gpu_open(int ordinal, const char **reason);

/* Gives back the memory and, with the last Gpu of the process, the context. Accepts NULL. */
void gpu_close(Gpu *gpu);

/* Thread-safe. The job's window is not empty. After a failure the job may be run again elsewhere. */
bool gpu_run(Gpu *gpu, const Job *job, const char **reason);

/* How "auto" learns, for one operation, whether the GPU is faster. The operation starts on the CPU. Once it
 * has spent long enough there to pay for a CUDA context, a trial of real jobs goes to the GPU, and the side
 * with the better rate keeps it. The caller does the locking. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum { RACE_CPU_RUNS, RACE_GPU_RUNS, RACE_CPU_WON, RACE_GPU_WON } RaceStage;

typedef struct {
    size_t jobs;
    double bytes;
    double seconds;
} RaceScore;

/* Starts as zeros. */
typedef struct {
    RaceStage stage;
    RaceScore cpu;
    RaceScore gpu;
} Race;

bool race_wants_gpu(const Race *race);

/* Records a finished job. `patience` is the CPU time after which the trial begins. */
void race_record_cpu(Race *race, size_t bytes, double seconds, double patience);
void race_record_gpu(Race *race, size_t bytes, double seconds);

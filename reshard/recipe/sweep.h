/* Prefetch for a loader that maps a file. It first glances at the start of each tensor in turn, and only then
 * reads them, on several threads and in its own order. Private to this folder. */
#pragma once

#include <pthread.h>

#include "reshard/recipe/nodes/node.h"

enum { SWEEPS = 16 };

/* A guess at one such loader. The recipe may be gone, and another be at its address. */
typedef struct {
    const Recipe *recipe;
    uint64_t size;
    size_t glances;
    uint64_t last_glance;
    uint64_t furthest;   /* that it has read to */
    uint64_t glanced_to; /* the last start of a tensor that was prefetched */
    uint64_t fetched_to;
    uint64_t credit; /* bytes that may yet be fetched between the glances */
} Sweep;

typedef struct {
    pthread_mutex_t lock;
    Sweep of_files[SWEEPS];
    size_t begun;
} Sweeps;

/* Call it after reading this range of a file. */
void sweeps_notice(Sweeps *sweeps, Reading *reading, Range range);

/* Prefetch for a loader that maps a file. It first glances at the start of each tensor in turn, and only then
 * reads them, on several threads and in its own order. Private to this folder. */
#pragma once

#include "reshard/recipe/nodes/node.h"

enum { NEXT_GLANCES = 4 }; /* prefetched for each one that is seen */

/* What to prefetch, most urgent first. Any range may be empty. */
typedef struct {
    Range stream;
    Range glances[NEXT_GLANCES];
    Range gaps;
} Forecast;

/* A guess at one such loader. It starts zeroed. */
typedef struct {
    size_t glances;
    uint64_t last_glance;
    uint64_t furthest;   /* that it has read to */
    uint64_t glanced_to; /* the last start of a tensor that was prefetched */
    uint64_t fetched_to;
    uint64_t unread; /* bytes between the glances that were fetched, and that it has not come back for */
} Sweep;

/* Fills in the glances and gaps that should follow this read of its file; `most` limits the gaps. */
void sweep_notice(Sweep *sweep, Range range, uint64_t most, Forecast *forecast);

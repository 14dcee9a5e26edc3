/* The inside of a Runtime. Private to this folder. */
#pragma once

#include "reshard/cache/cache.h"
#include "reshard/recipe/ahead.h"
#include "reshard/recipe/worker.h"

struct Runtime {
    KernelDevice *device;
    Ahead *ahead;

    /* All or none. */
    Cache *cache;
    Ring *ring;
    Worker *store;

    bool keeps_copies;
    bool warming;
};

/* For parsers: the CPU, and no cache. Starts no thread. NULL when memory is short. */
Runtime *runtime_plain(void);

/* Queues a job that writes to the cache. False if it was dropped. */
bool runtime_store_later(const Reading *reading, Job *job, Range range);

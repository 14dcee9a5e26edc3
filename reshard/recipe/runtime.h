/* The inside of a Runtime. Private to this folder. */
#pragma once

#include "kernels/kernels.h"
#include "reshard/recipe/read.h"

struct Runtime {
    KernelDevice *device;
    bool gathers_on_device; /* even where pointing at the runs would do */
};

/* For parsers: the CPU, and no cache. Starts no thread. NULL when memory is short. */
Runtime *runtime_plain(void);

/* Holds every kernel of a device to the reference. Needs no test library, so that it also runs cross-compiled
 * and on a bare GPU machine. Each function prints the first difference to stderr and returns false. */
#pragma once

#include "kernels/kernels.h"

/* One random case for each kernel, of between `least` and `most` elements. */
bool properties_hold(KernelDevice *device, uint64_t seed, size_t least, size_t most);

/* What chance rarely hits: every fp16 and bf16, the fp32 values on and beside each tie between two of them,
 * quotients out of range, and a matrix and an item too large for one tile. */
bool properties_hold_at_edges(KernelDevice *device);

/* Jobs that fill a GPU's buffers. They take seconds. */
bool properties_hold_at_size(KernelDevice *device);

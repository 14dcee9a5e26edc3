/* Decides where each job runs, and keeps the GPU open for as long as it is of use. */
#pragma once

#include "kernels/cpu/loops.h"
#include "kernels/job.h"

bool device_run(KernelDevice *device, const Job *job);

/* For tests and benchmarks, before the first kernel: other CPU loops than the best, and the CPU time that an
 * operation must have taken before "auto" tries it on the GPU. */
void device_set_loops(KernelDevice *device, const Loops *loops);
void device_set_patience(KernelDevice *device, double seconds);

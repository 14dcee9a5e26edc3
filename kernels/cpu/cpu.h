/* Runs a job on the CPU: cuts it into pieces for the cores, and pieces into spans for the inner loops. */
#pragma once

#include "kernels/cpu/loops.h"
#include "kernels/job.h"

/* The job's window is not empty. */
void cpu_run(const Loops *loops, const Job *job);

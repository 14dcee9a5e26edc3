#include "kernels/race.h"

enum { WARM_UP_JOBS = 8, TRIAL_JOBS = 32 };

/* The job that reads the checkpoint needs the GPU too, so a narrow win is not enough. */
static const double winning_margin = 1.25;

bool race_wants_gpu(const Race *race)
{
    return race->stage == RACE_GPU_RUNS || race->stage == RACE_GPU_WON;
}

void race_record_cpu(Race *race, size_t bytes, double seconds, double patience)
{
    if (race->stage != RACE_CPU_RUNS)
        return;
    race->cpu.bytes += (double)bytes;
    race->cpu.seconds += seconds;
    if (race->cpu.seconds >= patience)
        race->stage = RACE_GPU_RUNS;
}

void race_record_gpu(Race *race, size_t bytes, double seconds)
{
    if (race->stage != RACE_GPU_RUNS || ++race->gpu.jobs <= WARM_UP_JOBS)
        return;
    race->gpu.bytes += (double)bytes;
    race->gpu.seconds += seconds;
    if (race->gpu.jobs < WARM_UP_JOBS + TRIAL_JOBS)
        return;
    bool faster = race->gpu.bytes * race->cpu.seconds > winning_margin * race->cpu.bytes * race->gpu.seconds;
    race->stage = faster ? RACE_GPU_WON : RACE_CPU_WON;
}

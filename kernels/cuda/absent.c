#include "kernels/cuda/gpu.h"

static const char not_built[] = "this build has no CUDA back end";

const bool gpu_is_built = false;

bool gpu_has_driver(const char **reason)
{
    *reason = not_built;
    return false;
}

Gpu *gpu_open(int ordinal, const char **reason)
{
    (void)ordinal;
    *reason = not_built;
    return NULL;
}

void gpu_close(Gpu *gpu)
{
    (void)gpu;
}

bool gpu_run(Gpu *gpu, const Job *job, const char **reason)
{
    (void)gpu;
    (void)job;
    *reason = not_built;
    return false;
}

#include "kernels/cuda/gpu.h"

#include <dlfcn.h>

/* Any call into the runtime may initialize CUDA, and it reports a missing driver as an outdated one. */
bool gpu_has_driver(const char **reason)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NODELETE);
    if (driver)
        dlclose(driver);
    else
        *reason = "no CUDA driver is installed";
    return driver != NULL;
}

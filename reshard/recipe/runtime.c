#include "reshard/recipe/runtime.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "reshard/base/log.h"

Runtime *runtime_plain(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static Runtime plain;
    pthread_mutex_lock(&lock);
    if (!plain.device)
        plain.device = kernel_device_open("cpu", NULL, NULL);
    Runtime *runtime = plain.device ? &plain : NULL;
    pthread_mutex_unlock(&lock);
    return runtime;
}

static void say_notice(void *context, const char *message)
{
    (void)context;
    log_notice("%s", message);
}

static bool open_device(Runtime *runtime, const char *name, Error *error)
{
    runtime->device = kernel_device_open(name, say_notice, NULL);
    if (!runtime->device)
        return error_from_errno(error, "cannot use device=%s (auto, cpu, cuda or cuda:N)", name);
    runtime->gathers_on_device = strncmp(name, "cuda", strlen("cuda")) == 0;
    return kernel_device_probe(runtime->device) ||
           error_set(error, ENODEV, "%s", kernel_device_error(runtime->device));
}

Runtime *runtime_open(const RuntimeOptions *options, Error *error)
{
    Runtime *runtime = calloc(1, sizeof *runtime);
    if (!runtime) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    if (!open_device(runtime, options->device ? options->device : "auto", error)) {
        runtime_close(runtime);
        return NULL;
    }
    return runtime;
}

void runtime_flush(Runtime *runtime)
{
    (void)runtime;
}

void runtime_close(Runtime *runtime)
{
    if (!runtime)
        return;
    kernel_device_close(runtime->device);
    free(runtime);
}

const char *runtime_device(const Runtime *runtime)
{
    return kernel_device_name(runtime->device);
}

uint64_t runtime_cache_bytes(Runtime *runtime)
{
    (void)runtime;
    return 0;
}

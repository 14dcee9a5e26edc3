#include "reshard/recipe/runtime.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "reshard/base/log.h"

enum { STORE_JOBS = 16384 };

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
    return kernel_device_probe(runtime->device) ||
           error_set(error, ENODEV, "%s", kernel_device_error(runtime->device));
}

static bool open_cache(Runtime *runtime, const RuntimeOptions *options, Error *error)
{
    runtime->cache = cache_open(options->cache_dir, options->cache_max, error);
    if (!runtime->cache) {
        log_notice("%s; reads go on without a cache", error->message);
        return true;
    }
    signal(SIGXFSZ, SIG_IGN); /* an entry larger than `ulimit -f` must not end the process */
    runtime->keeps_copies = options->cache == CACHE_ALL;
    runtime->warming = options->warming;
    runtime->ring = ring_open();
    if (!runtime->ring)
        return error_set(error, ENOMEM, "out of memory");
    runtime->store = worker_open(runtime, STORE_JOBS, true, error);
    return runtime->store != NULL;
}

Runtime *runtime_open(const RuntimeOptions *options, Error *error)
{
    Runtime *runtime = calloc(1, sizeof *runtime);
    if (!runtime) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    if (open_device(runtime, options->device ? options->device : "cpu", error) &&
        (options->cache == CACHE_OFF || open_cache(runtime, options, error)))
        runtime->ahead = ahead_open(runtime, error);
    if (runtime->ahead)
        return runtime;
    runtime_close(runtime);
    return NULL;
}

bool runtime_store_later(const Reading *reading, Job *job, Range range)
{
    Runtime *runtime = reading->runtime;
    if (!reading->what->retain)
        return false;
    while (!worker_add(runtime->store, reading->what, job, range)) {
        if (!runtime->warming)
            return false;
        worker_flush(runtime->store);
    }
    return true;
}

void runtime_flush(Runtime *runtime)
{
    if (runtime->store)
        worker_flush(runtime->store);
}

void runtime_close(Runtime *runtime)
{
    if (!runtime)
        return;
    ahead_close(runtime->ahead);
    runtime_flush(runtime);
    worker_close(runtime->store);
    ring_close(runtime->ring);
    cache_close(runtime->cache);
    kernel_device_close(runtime->device);
    free(runtime);
}

const char *runtime_device(const Runtime *runtime)
{
    return kernel_device_name(runtime->device);
}

uint64_t runtime_cache_bytes(Runtime *runtime)
{
    CacheUsage usage;
    Error error;
    return runtime->cache && cache_usage(runtime->cache, &usage, &error) ? usage.bytes : 0;
}

#include "fs/mount/tidier.h"

#include <errno.h>
#include <time.h>

#include "fs/base/thread.h"

enum { TIDY_SECONDS = 10 };

static bool await_turn(Tidier *tidier)
{
    struct timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    due.tv_sec += TIDY_SECONDS;
    pthread_mutex_lock(&tidier->lock);
    while (tidier->running && pthread_cond_timedwait(&tidier->stopped, &tidier->lock, &due) != ETIMEDOUT)
        continue;
    bool running = tidier->running;
    pthread_mutex_unlock(&tidier->lock);
    return running;
}

static void *tidy(void *argument)
{
    Tidier *tidier = argument;
    while (await_turn(tidier))
        engine_tidy(tidier->engine);
    return NULL;
}

void tidier_start(Tidier *tidier, Engine *engine)
{
    *tidier = (Tidier){engine, PTHREAD_MUTEX_INITIALIZER, .running = true};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&tidier->stopped, &monotonic);
    pthread_condattr_destroy(&monotonic);
    if (!thread_start(&tidier->thread, tidy, tidier))
        tidier->running = false;
}

void tidier_stop(Tidier *tidier)
{
    if (!tidier->running)
        return;
    pthread_mutex_lock(&tidier->lock);
    tidier->running = false;
    pthread_cond_signal(&tidier->stopped);
    pthread_mutex_unlock(&tidier->lock);
    pthread_join(tidier->thread, NULL);
}

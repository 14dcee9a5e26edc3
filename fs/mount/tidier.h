/* The thread that calls engine_tidy() now and then, for as long as a mount is served. */
#pragma once

#include <pthread.h>

#include "reshard/tree/engine.h"

typedef struct {
    Engine *engine;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
    pthread_t thread;
    bool running;
} Tidier;

/* If the thread cannot be started, the mount goes on without it. */
void tidier_start(Tidier *tidier, Engine *engine);
void tidier_stop(Tidier *tidier);

#pragma once

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

/* Starts a thread that leaves signals to the one that serves, whose wait they must interrupt. Sets errno. */
static inline bool thread_start(pthread_t *thread, void *(*work)(void *), void *argument)
{
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    errno = pthread_create(thread, NULL, work, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !errno;
}

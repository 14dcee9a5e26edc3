#include "reshard/recipe/once.h"

#include <pthread.h>

/* Waiting is rare, so all waiters share one condition and a Once stays four bytes. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;
static atomic_int waiters;

bool once_try_claim(Once *once)
{
    unsigned expected = ONCE_OPEN;
    return *once == ONCE_OPEN && atomic_compare_exchange_strong(once, &expected, ONCE_BUSY);
}

bool once_claim(Once *once)
{
    while (*once < ONCE_DONE) {
        if (once_try_claim(once))
            return true;
        pthread_mutex_lock(&lock);
        waiters++;
        while (*once == ONCE_BUSY)
            pthread_cond_wait(&finished, &lock);
        waiters--;
        pthread_mutex_unlock(&lock);
    }
    return false;
}

void once_wake(void)
{
    if (waiters == 0)
        return;
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&finished);
    pthread_mutex_unlock(&lock);
}

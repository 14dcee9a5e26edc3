/* Preloaded into a daemon, makes its idle time pass a thousand times as fast: the clock that the memo reads,
 * and the tidier's wait. Nothing else in ckptfs uses either. */
#include <pthread.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPEED = 1000, SECOND = 1000000000 };

static long long nanoseconds(clockid_t clock)
{
    struct timespec now;
    syscall(SYS_clock_gettime, clock, &now);
    return (long long)now.tv_sec * SECOND + now.tv_nsec;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */

int clock_gettime(clockid_t clock, struct timespec *now)
{
    if (clock != CLOCK_MONOTONIC_COARSE)
        return (int)syscall(SYS_clock_gettime, clock, now);
    *now = (struct timespec){.tv_sec = nanoseconds(CLOCK_MONOTONIC) / (SECOND / SPEED)};
    return 0;
}

int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *lock, const struct timespec *due)
{
    long long now = nanoseconds(CLOCK_MONOTONIC);
    long long end = now + ((long long)due->tv_sec * SECOND + due->tv_nsec - now) / SPEED;
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC,
                                  &(struct timespec){end / SECOND, end % SECOND});
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

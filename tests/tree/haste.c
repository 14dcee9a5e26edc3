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

int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *lock, clockid_t clock,
                           const struct timespec *due)
{
    long long left = (long long)due->tv_sec * SECOND + due->tv_nsec - nanoseconds(clock);
    long long end = nanoseconds(CLOCK_REALTIME) + left / SPEED;
    return pthread_cond_timedwait(condition, lock, &(struct timespec){end / SECOND, end % SECOND});
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* A caller takes tasks from its own loop and then waits only for tasks that are already running elsewhere.
 * Nothing ever waits for a free thread, which is why nested and concurrent loops cannot deadlock. */
#include "kernels/kernels.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

/* A thread reserves a dozen MiB, and the pool must leave most of a limited address space to others. */
enum { ADDRESS_SPACE_A_THREAD = 128 << 20 };

typedef struct Loop {
    struct Loop *next;
    KernelTask *task;
    void *context;
    size_t count;
    size_t started;
    size_t ended;
    pthread_cond_t all_ended;
} Loop;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    Loop *loops; /* those with tasks yet to start, newest first */
    size_t threads;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static size_t most_threads = SIZE_MAX;

static void forget_threads(void)
{
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.has_work, NULL);
    pool.loops = NULL;
    pool.threads = 0;
}

static void set_up(void)
{
    struct rlimit space;
    if (getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY)
        most_threads = 1 + space.rlim_cur / ADDRESS_SPACE_A_THREAD;
    pthread_atfork(NULL, NULL, forget_threads);
}

size_t kernel_thread_count(void)
{
    pthread_once(&once, set_up);
    cpu_set_t allowed;
    bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    long count = known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    size_t cores = count > 1 ? (size_t)count : 1;
    return cores < most_threads ? cores : most_threads;
}

static void unlist(const Loop *loop)
{
    for (Loop **link = &pool.loops; *link; link = &(*link)->next) {
        if (*link == loop) {
            *link = loop->next;
            return;
        }
    }
}

/* Entered and left with the lock held. */
static void run_next_task(Loop *loop)
{
    size_t index = loop->started++;
    if (loop->started == loop->count)
        unlist(loop);
    pthread_mutex_unlock(&pool.lock);
    loop->task(loop->context, index);
    pthread_mutex_lock(&pool.lock);
    if (++loop->ended == loop->count)
        pthread_cond_signal(&loop->all_ended);
}

static _Noreturn void *serve(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        if (pool.loops)
            run_next_task(pool.loops);
        else
            pthread_cond_wait(&pool.has_work, &pool.lock);
    }
}

static bool start_thread(void)
{
    /* A signal for the process must reach a thread that is waiting for it, but a blocked fault would kill. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, serve, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started)
        pthread_detach(thread);
    return started;
}

void kernel_parallel_for(size_t count, KernelTask *task, void *context)
{
    /* A thread of lower priority than its process would hand that down to new threads for good, and would
     * take the cores that it is meant to leave to others. */
    bool works_alone = count < 2 || sched_getscheduler(0) != sched_getscheduler(getpid());
    size_t cores = works_alone ? 1 : kernel_thread_count();
    if (cores < 2) {
        for (size_t index = 0; index < count; index++)
            task(context, index);
        return;
    }
    Loop loop = {.task = task, .context = context, .count = count, .all_ended = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&pool.lock);
    loop.next = pool.loops;
    pool.loops = &loop;
    for (size_t others = 1; others < count && others < cores; others++) {
        if (pool.threads < cores - 1 && start_thread())
            pool.threads++;
        pthread_cond_signal(&pool.has_work);
    }
    while (loop.started < count)
        run_next_task(&loop);
    while (loop.ended < count)
        pthread_cond_wait(&loop.all_ended, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_destroy(&loop.all_ended);
}

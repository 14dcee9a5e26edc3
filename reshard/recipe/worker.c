#include "reshard/recipe/worker.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>

#include "reshard/base/address_space.h"

/* An order keeps its owner's plan in memory and its sources open, even deleted ones. */
enum { MOST_OWNERS = 256 };

typedef struct {
    const void *owner;
    size_t orders; /* none: the slot is free */
} Tally;

typedef struct {
    Job *job;
    Range range;
    Readable what;
    Tally *tally;
} Order;

struct Worker {
    Runtime *runtime;
    bool humble;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;

    /* A humble thread may starve on a busy machine, so a flush does not wait for its job but takes it over.
     */
    atomic_bool interrupted;
    bool flushing;
    bool busy; /* with the first order, which stays queued until it is done */
    bool closing;

    Tally tallies[MOST_OWNERS];
    size_t first;
    size_t count;
    size_t capacity;
    Order orders[];
};

static Order *order_at(Worker *worker, size_t index)
{
    return &worker->orders[(worker->first + index) % worker->capacity];
}

/* The owner's, or else a free one, or else NULL. */
static Tally *find_tally(Worker *worker, const void *owner)
{
    Tally *spare = NULL;
    for (Tally *tally = worker->tallies; tally < worker->tallies + MOST_OWNERS; tally++) {
        if (tally->owner == owner)
            return tally;
        if (!tally->orders)
            spare = tally;
    }
    return spare;
}

static void drop_orders(Worker *worker, size_t count)
{
    for (size_t i = 0; i < count; i++)
        order_at(worker, i)->tally->orders--;
    worker->first = (worker->first + count) % worker->capacity;
    worker->count -= count;
}

static void release(const Order *order)
{
    order->what.release(order->what.owner);
}

static void run(Worker *worker, const Order *order, const atomic_bool *interrupted)
{
    SCRATCH_SCOPE;
    Error error;
    Reading reading = {
        .runtime = worker->runtime, .what = &order->what, .error = &error, .interrupted = interrupted};
    order->job(&reading, order->range);
    reading_end(&reading, true);
}

static void run_first(Worker *worker)
{
    const Order *order = order_at(worker, 0);
    worker->busy = true;
    pthread_mutex_unlock(&worker->lock);
    run(worker, order, &worker->interrupted);
    bool done = !worker->interrupted;
    if (done)
        release(order);
    pthread_mutex_lock(&worker->lock);
    drop_orders(worker, done ? 1 : 0);
    worker->busy = false;
    pthread_cond_broadcast(&worker->changed);
}

/* Only a privileged process can leave SCHED_IDLE; others wait a little longer for the thread to stop. */
static void set_awaited(Worker *worker, bool awaited)
{
    if (worker->humble)
        pthread_setschedparam(worker->thread, awaited ? SCHED_OTHER : SCHED_IDLE, &(struct sched_param){0});
}

static void *work(void *argument)
{
    Worker *worker = argument;
    pthread_mutex_lock(&worker->lock);
    while (!worker->closing) {
        if (worker->count && !worker->flushing)
            run_first(worker);
        else
            pthread_cond_wait(&worker->changed, &worker->lock);
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

/* The thread takes no signal that is meant for the process, only those of its own faults. */
static int start_thread(Worker *worker)
{
    sigset_t blocked;
    sigset_t former;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &former);
    int cause = pthread_create(&worker->thread, NULL, work, worker);
    pthread_sigmask(SIG_SETMASK, &former, NULL);
    return cause;
}

Worker *worker_open(Runtime *runtime, size_t capacity, bool humble, Error *error)
{
    Worker *worker = calloc(1, sizeof *worker + capacity * sizeof(Order));
    if (!worker) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    worker->runtime = runtime;
    worker->humble = humble;
    worker->capacity = capacity;
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->changed, NULL);
    errno = start_thread(worker);
    if (errno == 0) {
        set_awaited(worker, false);
        return worker;
    }
    error_from_errno(error, "cannot start a thread");
    address_space_explain(error->message, sizeof error->message);
    free(worker);
    return NULL;
}

void worker_close(Worker *worker)
{
    if (!worker)
        return;
    set_awaited(worker, true);
    pthread_mutex_lock(&worker->lock);
    worker->closing = true;
    worker->interrupted = true;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->thread, NULL);
    for (size_t i = 0; i < worker->count; i++)
        release(order_at(worker, i));
    pthread_cond_destroy(&worker->changed);
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}

bool worker_add(Worker *worker, const Readable *what, Job *job, Range range)
{
    pthread_mutex_lock(&worker->lock);
    Tally *tally = find_tally(worker, what->owner);
    bool has_room = tally && worker->count < worker->capacity;
    if (has_room) {
        *tally = (Tally){what->owner, tally->orders + 1};
        what->retain(what->owner);
        *order_at(worker, worker->count++) = (Order){job, range, *what, tally};
    }
    pthread_mutex_unlock(&worker->lock);
    if (has_room)
        pthread_cond_broadcast(&worker->changed);
    return has_room;
}

static void flush_order(void *worker, size_t index)
{
    const Order *order = order_at(worker, index);
    run(worker, order, NULL);
    release(order);
}

void worker_flush(Worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    while (worker->flushing)
        pthread_cond_wait(&worker->changed, &worker->lock);
    worker->flushing = true;
    worker->interrupted = true;
    set_awaited(worker, true);
    while (worker->busy)
        pthread_cond_wait(&worker->changed, &worker->lock);
    size_t count = worker->count;
    pthread_mutex_unlock(&worker->lock);

    kernel_parallel_for(count, flush_order, worker);

    pthread_mutex_lock(&worker->lock);
    drop_orders(worker, count);
    set_awaited(worker, false);
    worker->flushing = false;
    worker->interrupted = false;
    pthread_cond_broadcast(&worker->changed);
    pthread_mutex_unlock(&worker->lock);
}

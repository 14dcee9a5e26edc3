#include "reshard/recipe/ahead.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "reshard/recipe/worker.h"

enum {
    STREAMS = 128,
    SLACK = 64 << 10, /* a reader who skips or repeats this little is still sequential */
    FURTHEST_FETCH = 64 << 20,
    FURTHEST_WORK = 4 << 20,
    FEW_READERS = 4, /* with more the cores are busy, and early results are overwritten before their use */
    JOBS = 4,
    PREPARED_FILES = 256,
    ZIP_TAIL = 128, /* reaches past the end records, into the directory */
    SWEEPS = 16,
    GLANCE = 64 << 10, /* the least that Linux reads around a page fault */
    NEXT_GLANCES = 4,  /* fetched for each one that is seen */
    LEAST_GLANCES = 6, /* before the gaps between them are fetched */
    FURTHEST_SWEEP = 32 << 20,
};

/* A guess at one reader. The recipe is only compared, since it may be gone. */
typedef struct {
    const Recipe *recipe;
    uint64_t start;
    uint64_t position;
    uint64_t fetched_to;
    uint64_t worked_to;
    uint64_t last_turn;
} Stream;

/* A loader that maps a file first touches each of its tensors in turn, and only then reads them. */
typedef struct {
    const Recipe *recipe;
    size_t glances; /* reads that each lay beyond all earlier ones, with a gap */
    uint64_t furthest;
    uint64_t glanced_to; /* by us, ahead of the reader */
    uint64_t fetched_to;
    uint64_t credit; /* bytes that may yet be fetched; grows a little faster than they are read */
} Sweep;

struct Ahead {
    Runtime *runtime;
    Worker *worker;
    Worker *preparer; /* started on first use, under the lock */
    pthread_mutex_t lock;
    uint64_t turn;
    Stream streams[STREAMS];
    Sweep sweeps[SWEEPS];
    size_t sweeps_begun;
};

Ahead *ahead_open(Runtime *runtime, Error *error)
{
    Ahead *ahead = calloc(1, sizeof *ahead);
    if (!ahead) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    ahead->runtime = runtime;
    pthread_mutex_init(&ahead->lock, NULL);
    ahead->worker = worker_open(runtime, JOBS, false, error);
    if (ahead->worker)
        return ahead;
    ahead_close(ahead);
    return NULL;
}

void ahead_close(Ahead *ahead)
{
    if (!ahead)
        return;
    worker_close(ahead->preparer);
    worker_close(ahead->worker);
    pthread_mutex_destroy(&ahead->lock);
    free(ahead);
}

static Stream *find_stream(Ahead *ahead, Range range)
{
    Stream *oldest = ahead->streams;
    for (Stream *stream = ahead->streams; stream < ahead->streams + STREAMS; stream++) {
        if (stream->recipe == range.of && range.offset >= stream->start &&
            range.offset + SLACK >= stream->position && range.offset <= stream->position + SLACK)
            return stream;
        if (stream->last_turn < oldest->last_turn)
            oldest = stream;
    }
    *oldest = (Stream){.recipe = range.of, .start = range.offset};
    return oldest;
}

/* Moves a frontier to `lead` bytes past the range once half of its lead is used up; returns the new ground.
 */
static Range advance(uint64_t *frontier, Range range, uint64_t lead)
{
    uint64_t end = range.offset + range.size;
    uint64_t from = MAX(*frontier, range.offset);
    if (from >= MIN(end + lead / 2, range.of->size))
        return (Range){range.of, 0, 0};
    *frontier = MIN(end + lead, range.of->size);
    return (Range){range.of, from, *frontier - from};
}

static void work_ahead(Reading *reading, Range range)
{
    reading->uses_cache = true;
    reading->works_ahead = true;
    range_prefetch(reading, range);
}

Range ahead_notice(Ahead *ahead, Reading *reading, Range range)
{
    pthread_mutex_lock(&ahead->lock);
    Stream *stream = find_stream(ahead, range);
    uint64_t behind = range.offset - stream->start;
    bool alone = ahead->turn - stream->last_turn < FEW_READERS;
    stream->last_turn = ++ahead->turn;
    stream->position = range.offset + range.size;
    Range fetch = advance(&stream->fetched_to, range, MIN(2 * behind, FURTHEST_FETCH));
    Range work =
        advance(&stream->worked_to, (Range){range.of, stream->position, 0}, MIN(behind / 2, FURTHEST_WORK));
    pthread_mutex_unlock(&ahead->lock);

    if (alone && work.size >= STEP && reading->what->retain && kernel_thread_count() > 1)
        worker_add(ahead->worker, reading->what, work_ahead, work);
    uint64_t end = range.offset + range.size;
    range_prefetch(reading, range_take(&fetch, end - MIN(fetch.offset, end)));
    return fetch;
}

static Sweep *find_sweep(Ahead *ahead, const Recipe *recipe)
{
    for (Sweep *sweep = ahead->sweeps; sweep < ahead->sweeps + SWEEPS; sweep++)
        if (sweep->recipe == recipe)
            return sweep;
    Sweep *oldest = &ahead->sweeps[ahead->sweeps_begun++ % SWEEPS];
    *oldest = (Sweep){recipe, .credit = FURTHEST_SWEEP};
    return oldest;
}

/* The starts of the next few tensors, which are the parts of the file's recipe. */
typedef struct {
    uint64_t position;
    uint64_t starts[NEXT_GLANCES];
    size_t count;
} Glances;

static bool add_glance(void *context, Range part, double share)
{
    (void)share;
    Glances *next = context;
    next->position += part.size;
    if (part.size >= GLANCE)
        next->starts[next->count++] = next->position;
    return next->count < NEXT_GLANCES;
}

static Glances next_glances(Sweep *sweep)
{
    Glances next = {.position = MAX(sweep->glanced_to, sweep->furthest)};
    range_inputs((Range){sweep->recipe, next.position, sweep->recipe->size - next.position}, add_glance,
                 &next);
    sweep->glanced_to = next.position;
    return next;
}

/* The loader may take the tensors in another order than the file's, so this follows it when it jumps. */
static Range next_gaps(Sweep *sweep, Range range, bool is_glance)
{
    if (!is_glance &&
        (range.offset > sweep->fetched_to || range.offset + 2 * FURTHEST_SWEEP < sweep->fetched_to))
        sweep->fetched_to = range.offset;
    uint64_t end = MAX(MIN(sweep->furthest, range.offset + FURTHEST_SWEEP), sweep->fetched_to);
    Range gaps = {sweep->recipe, sweep->fetched_to, MIN(end - sweep->fetched_to, sweep->credit)};
    if (sweep->glances < LEAST_GLANCES || gaps.size < 4 * BAND)
        gaps.size = 0;
    sweep->fetched_to += gaps.size;
    sweep->credit -= gaps.size;
    return gaps;
}

void ahead_sweep(Ahead *ahead, Reading *reading, Range range)
{
    if (range.size < GLANCE)
        return;
    pthread_mutex_lock(&ahead->lock);
    Sweep *sweep = find_sweep(ahead, range.of);
    bool is_glance = range.offset > sweep->furthest + BAND;
    if (is_glance && !sweep->glances++)
        sweep->fetched_to = range.offset;
    sweep->furthest = MAX(sweep->furthest, range.offset + range.size);
    sweep->credit = MIN(sweep->credit + range.size + range.size / 4, FURTHEST_SWEEP);
    Glances next = is_glance && sweep->glances > 1 ? next_glances(sweep) : (Glances){0};
    Range gaps = next_gaps(sweep, range, is_glance);
    pthread_mutex_unlock(&ahead->lock);

    for (size_t i = 0; i < next.count; i++) {
        /* A fault reads as much before its page as after, and starts at a page's boundary. */
        uint64_t reach = range.size / 2 + (uint64_t)getpagesize();
        uint64_t start = next.starts[i] - MIN(reach, next.starts[i]);
        range_prefetch(reading, (Range){range.of, start, MIN(2 * reach, range.of->size - start)});
    }
    range_prefetch(reading, gaps);
}

static void read_tail(Reading *reading, Range tail)
{
    char bytes[ZIP_TAIL];
    reading->uses_cache = true;
    range_copy(reading, tail, bytes);
}

void ahead_prepare(Ahead *ahead, const Readable *what)
{
    pthread_mutex_lock(&ahead->lock);
    if (!ahead->preparer)
        ahead->preparer = worker_open(ahead->runtime, PREPARED_FILES, false, &(Error){0});
    Worker *preparer = ahead->preparer;
    pthread_mutex_unlock(&ahead->lock);
    uint64_t size = MIN(what->recipe->size, ZIP_TAIL);
    if (preparer)
        worker_add(preparer, what, read_tail, (Range){what->recipe, what->recipe->size - size, size});
}

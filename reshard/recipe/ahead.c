#include "reshard/recipe/ahead.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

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

struct Ahead {
    Runtime *runtime;
    Worker *worker;
    Worker *preparer; /* started on first use, under the lock */
    pthread_mutex_t lock;
    uint64_t turn;
    Stream streams[STREAMS];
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

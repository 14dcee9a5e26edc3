#include "reshard/recipe/ahead.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "reshard/recipe/worker.h"

enum {
    STREAMS = 128,
    SLACK = 64 << 10, /* a reader who skips or repeats this little is still sequential */
    FURTHEST_FETCH = 64 << 20,
    FILES = 16,
    GRAINS = 8192, /* of a file */
    FIRST_CREDIT = 32 << 20,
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

/* What is known of all readers of one file. The recipe may be gone, and another be at its address.
 *
 * A lead is wasted where its reader stops, and a reader of one rank's slices stops in every tensor. So beyond
 * the first credit, about a quarter more of a file is fetched than is read. */
typedef struct {
    const Recipe *recipe;
    uint64_t size;
    Sweep sweep;
    int64_t credit;              /* bytes that may yet be fetched */
    uint64_t asked[GRAINS / 64]; /* a bit for each grain that has been */
} File;

struct Ahead {
    Runtime *runtime;
    Worker *worker;
    Worker *preparer; /* started on first use, under the lock */
    pthread_mutex_t lock;
    uint64_t turn;
    Stream streams[STREAMS];
    File files[FILES];
    size_t files_begun;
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

static File *find_file(Ahead *ahead, const Recipe *recipe)
{
    for (File *file = ahead->files; file < ahead->files + FILES; file++)
        if (file->recipe == recipe && file->size == recipe->size)
            return file;
    File *oldest = &ahead->files[ahead->files_begun++ % FILES];
    *oldest = (File){recipe, recipe->size, .credit = FIRST_CREDIT};
    return oldest;
}

/* Charges the file for the grains of `wanted` that are new, and cuts it short where the credit ends, though
 * not before `needed_to`. */
static Range afford(File *file, Range wanted, uint64_t needed_to)
{
    uint64_t grain = MAX(file->size / GRAINS + 1, SLACK);
    for (uint64_t i = wanted.offset / grain; wanted.size && i * grain < wanted.offset + wanted.size; i++) {
        uint64_t bit = UINT64_C(1) << i % 64;
        if (file->asked[i / 64] & bit)
            continue;
        if (i * grain >= needed_to && file->credit <= 0)
            return range_take(&wanted, i * grain - MIN(wanted.offset, i * grain));
        file->asked[i / 64] |= bit;
        file->credit = MAX(file->credit - (int64_t)grain, -FIRST_CREDIT);
    }
    return wanted;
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

Forecast ahead_notice(Ahead *ahead, Reading *reading, Range range)
{
    Forecast forecast = {0};
    uint64_t end = range.offset + range.size;
    pthread_mutex_lock(&ahead->lock);
    File *file = find_file(ahead, range.of);
    Stream *stream = find_stream(ahead, range);
    uint64_t behind = range.offset - stream->start;
    bool alone = ahead->turn - stream->last_turn < FEW_READERS;
    stream->last_turn = ++ahead->turn;
    stream->position = end;
    file->credit = MIN(file->credit + (int64_t)(range.size + range.size / 4), FURTHEST_FETCH);
    Range wanted = advance(&stream->fetched_to, range, MIN(2 * behind, FURTHEST_FETCH));
    Range fetch = afford(file, wanted, end);
    stream->fetched_to -= wanted.size - fetch.size;
    uint64_t work_lead =
        MIN(MIN(behind / 2, FURTHEST_WORK), stream->fetched_to - MIN(end, stream->fetched_to));
    Range work = advance(&stream->worked_to, (Range){range.of, end, 0}, work_lead);
    sweep_notice(&file->sweep, range, (uint64_t)MAX(file->credit, 0), &forecast);
    forecast.gaps = afford(file, forecast.gaps, 0);
    pthread_mutex_unlock(&ahead->lock);

    if (alone && work.size >= STEP && reading->what->retain && kernel_thread_count() > 1)
        worker_add(ahead->worker, reading->what, work_ahead, work);
    range_prefetch(reading, range_take(&fetch, end - MIN(fetch.offset, end)));
    forecast.stream = fetch;
    return forecast;
}

void forecast_prefetch(Reading *reading, const Forecast *forecast)
{
    range_prefetch(reading, forecast->stream);
    for (size_t i = 0; i < NEXT_GLANCES; i++)
        range_prefetch(reading, forecast->glances[i]);
    range_prefetch(reading, forecast->gaps);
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

#include "fs/cli/sweep.h"

#include <pthread.h>
#include <sched.h>
#include <sys/param.h>

#include "fs/base/file.h"
#include "fs/base/scope.h"
#include "fs/cli/progress.h"
#include "reshard/recipe/audit.h"
#include "reshard/report/survey.h"

enum { FEWEST_WORKERS = 2, MOST_WORKERS = 32 };

typedef struct {
    Visit visit;
    Entry *entry;
    Arena *arena;  /* for the audit of a file that passes through, or NULL */
    Audit *audit;  /* NULL if records are not checked */
    uint64_t next; /* the first byte that nobody has taken */
    int workers;   /* none: the slot is free */
    bool begun;
} Slot;

typedef struct {
    const Walk *walk;
    const Item *const *files;
    size_t count;
    const Visitor *visitor;
    void *context;
    Sums *sums; /* NULL if records are not checked */
    Progress progress;

    pthread_mutex_t lock;
    pthread_cond_t begun;
    size_t next;
    Slot slots[MOST_WORKERS];
    bool failed;
    Error *error;
} Sweep;

/* ---- One file ---- */

typedef struct {
    Arena *arena;
    Source *source;
    const Recipe *records;
} Passed;

static void find_records(void *argument)
{
    Passed *passed = argument;
    survey_check_length(passed->arena, passed->source);
    passed->records = survey_records(passed->arena, passed->source).recipe;
}

/* The recipe of a file that passes through knows nothing of its records, so they are looked for now. */
static bool open_audit(Sums *sums, Slot *slot, Error *error)
{
    const Recipe *content = slot->entry->content.recipe;
    Passed passed = {.source = recipe_as_source(content)};
    if (passed.source) {
        passed.arena = slot->arena = arena_new();
        if (!passed.arena)
            return error_set(error, ENOMEM, "out of memory");
        if (!attempt(find_records, &passed, error))
            return false;
    }
    slot->audit = audit_open(sums, passed.records ? passed.records : content, error);
    return slot->audit != NULL;
}

static bool visit_range(const Sweep *sweep, const Slot *slot, uint64_t offset, size_t size, Error *error)
{
    if (slot->audit && !audit_range(slot->audit, offset, size, error))
        return false;
    if (sweep->visitor->range(sweep->context, &slot->visit, offset, size, error))
        return true;
    if (slot->audit)
        audit_explain(slot->audit, offset, size, error);
    return false;
}

static bool finish_file(const Sweep *sweep, const Slot *slot, Error *error)
{
    return (!slot->audit || audit_finish(slot->audit, error)) &&
           (!sweep->visitor->finish || sweep->visitor->finish(sweep->context, &slot->visit, error));
}

/* ---- Sharing the work ---- */

/* The functions below are entered and left with the lock held, and let go of it for their work. */

static void relock(Sweep *sweep, bool succeeded, const Error *error)
{
    pthread_mutex_lock(&sweep->lock);
    if (!succeeded && !sweep->failed)
        *sweep->error = *error;
    sweep->failed |= !succeeded;
}

static Slot *begin_file(Sweep *sweep)
{
    Slot *slot = sweep->slots;
    while (slot->workers)
        slot++;
    *slot = (Slot){.visit = {.item = sweep->files[sweep->next++], .fd = -1}, .workers = 1};
    pthread_mutex_unlock(&sweep->lock);
    Error error;
    slot->visit.entry = slot->entry = walk_entry(sweep->walk, slot->visit.item, &error);
    bool begun = slot->entry && (!sweep->sums || open_audit(sweep->sums, slot, &error)) &&
                 (!sweep->visitor->begin || sweep->visitor->begin(sweep->context, &slot->visit, &error));
    relock(sweep, begun, &error);
    slot->begun = begun;
    pthread_cond_broadcast(&sweep->begun);
    return slot;
}

static uint64_t bytes_left(const Slot *slot)
{
    return slot->workers ? (uint64_t)slot->visit.item->stat.st_size - slot->next : 0;
}

/* Writers of one file wait for each other in the kernel, so a file is shared only when no other is left. */
static Slot *join_file(Sweep *sweep)
{
    while (!sweep->failed) {
        Slot *most = sweep->slots;
        for (Slot *slot = sweep->slots; slot < sweep->slots + MOST_WORKERS; slot++)
            most = bytes_left(slot) > bytes_left(most) ? slot : most;
        if (!bytes_left(most))
            break;
        if (most->begun) {
            most->workers++;
            return most;
        }
        pthread_cond_wait(&sweep->begun, &sweep->lock);
    }
    return NULL;
}

static void visit_ranges(Sweep *sweep, Slot *slot)
{
    while (!sweep->failed && bytes_left(slot)) {
        uint64_t offset = slot->next;
        size_t size = MIN(bytes_left(slot), FILE_RANGE_BYTES);
        slot->next += size;
        pthread_mutex_unlock(&sweep->lock);
        Error error;
        bool visited = visit_range(sweep, slot, offset, size, &error);
        progress_add(&sweep->progress, size);
        relock(sweep, visited, &error);
    }
}

static void leave_file(Sweep *sweep, Slot *slot)
{
    if (--slot->workers)
        return;
    Slot last = *slot;
    const Visitor *visitor = sweep->visitor;
    bool complete = !sweep->failed;
    pthread_mutex_unlock(&sweep->lock);
    Error error;
    bool finished = complete && finish_file(sweep, &last, &error);
    if (last.begun && !finished && visitor->abandon)
        visitor->abandon(sweep->context, &last.visit);
    drop_fd(&last.visit.fd);
    audit_close(last.audit);
    arena_free(last.arena);
    entry_release(last.entry);
    relock(sweep, finished || !complete, &error);
}

static void *work(void *argument)
{
    Sweep *sweep = argument;
    pthread_mutex_lock(&sweep->lock);
    while (!sweep->failed) {
        Slot *slot = sweep->next < sweep->count ? begin_file(sweep) : join_file(sweep);
        if (!slot)
            break;
        visit_ranges(sweep, slot);
        leave_file(sweep, slot);
    }
    pthread_mutex_unlock(&sweep->lock);
    return NULL;
}

static int worker_count(void)
{
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) ? MOST_WORKERS : CPU_COUNT(&cores);
    return MIN(MAX(count, FEWEST_WORKERS), MOST_WORKERS);
}

static bool sweep_with(Sums *sums, const Walk *walk, const Item *const *files, size_t count,
                       const Visitor *visitor, void *context, Error *error)
{
    Sweep sweep = {walk,
                   files,
                   count,
                   visitor,
                   context,
                   sums,
                   .lock = PTHREAD_MUTEX_INITIALIZER,
                   .begun = PTHREAD_COND_INITIALIZER,
                   .error = error};
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += (uint64_t)files[i]->stat.st_size;
    progress_begin(&sweep.progress, visitor->verb, total);

    pthread_t helpers[MOST_WORKERS];
    int started = 0;
    for (int wanted = count ? worker_count() - 1 : 0; started < wanted; started++)
        if (pthread_create(&helpers[started], NULL, work, &sweep))
            break;
    work(&sweep);
    while (started)
        pthread_join(helpers[--started], NULL);
    progress_end(&sweep.progress);
    return !sweep.failed;
}

bool sweep_files(const Walk *walk, const Item *const *files, size_t count, const Visitor *visitor,
                 void *context, Error *error)
{
    Sums *sums = sums_new();
    bool done = sums ? sweep_with(sums, walk, files, count, visitor, context, error)
                     : error_set(error, ENOMEM, "out of memory");
    sums_free(sums);
    return done;
}

bool sweep_files_again(const Walk *walk, const Item *const *files, size_t count, const Visitor *visitor,
                       void *context, Error *error)
{
    return sweep_with(NULL, walk, files, count, visitor, context, error);
}

/* One pass over recipes, on all cores, that finds their CRCs and verifies the source records they cover.
 *
 * A CRC is the exclusive or of its pieces' shifted CRCs, so pieces may finish in any order. A record is
 * summed in blocks, each by the first task that is about to read it, so that it comes from memory only once.
 */
#include <errno.h>
#include <libdeflate.h>

#include "reshard/base/map.h"
#include "reshard/recipe/crc.h"

enum {
    TASK = 2 << 20,
    BLOCK = 128 << 10,
    TASKS_AHEAD = 16, /* how far prefetching runs ahead of the tasks that are running */
};

/* The share of strided runs that falls on one record is an estimate, so verify what is nearly covered too. */
#define COVERED 0.8

typedef struct {
    Record *record;
    double covered;       /* bytes */
    atomic_bool *claimed; /* for each block; NULL if the record is not to be verified */
    atomic_size_t unclaimed;
    atomic_uint crc;
} Audit;

/* A range to be read, in tasks. */
typedef struct {
    Range range;
    size_t first_task;
    uint64_t after;   /* bytes from its end to the end of the whole */
    atomic_uint *crc; /* of the whole; NULL if the range is a record that is only to be verified */
} Segment;

typedef struct {
    const Reading *parent;
    Arena *arena;
    const Recipe *const *recipes;
    size_t count;
    atomic_uint *crcs; /* NULL if all records are to be verified instead */

    VECTOR(Segment) segments;
    size_t task_count;
    VECTOR(Audit *) audits;
    Map audit_of; /* by record */
    atomic_bool failed;
} Pass;

/* ---- Planning ---- */

static void add_segment(Pass *pass, Range range, uint64_t after, atomic_uint *crc)
{
    PUSH(pass->arena, pass->segments, ((Segment){range, pass->task_count, after, crc}));
    pass->task_count += howmany(range.size, TASK);
}

typedef struct {
    Pass *pass;
    double share;
} Coverage;

static bool add_coverage(void *context, Range range, double share)
{
    Pass *pass = ((Coverage *)context)->pass;
    share *= ((Coverage *)context)->share;
    Record *record = node_record(range.of);
    if (!record)
        return !(range.of->traits & HAS_RECORD) ||
               range_inputs(range, add_coverage, &(Coverage){pass, share});

    Audit *audit = map_get_at(&pass->audit_of, record);
    if (!audit) {
        audit = NEW(pass->arena, Audit);
        audit->record = record;
        map_set_at(pass->arena, &pass->audit_of, record, audit);
        PUSH(pass->arena, pass->audits, audit);
    }
    audit->covered += share * (double)range.size;
    return true;
}

typedef struct {
    Pass *pass;
    atomic_uint *crc;
    uint64_t remaining;
} Whole;

static bool plan_range(void *context, Range range, double share)
{
    Whole *whole = context;
    if (range.of->kind->verbatim && !node_record(range.of))
        return range_inputs(range, plan_range, whole);
    whole->remaining -= range.size;
    uint32_t known;
    if (range_known_crc(range, &known)) {
        *whole->crc ^= crc_shift(known, whole->remaining);
        return true;
    }
    add_segment(whole->pass, range, whole->remaining, whole->crc);
    return add_coverage(&(Coverage){whole->pass, 1}, range, share);
}

/* Each chosen record also gets a segment at the end, for the blocks that no other task has touched. */
static void choose_audits(Pass *pass, double least_share)
{
    FOR_EACH(each, pass->audits) {
        Audit *audit = *each;
        const Recipe *record = &audit->record->node;
        if (audit->record->verified || audit->covered < least_share * (double)record->size)
            continue;
        audit->unclaimed = howmany(record->size, BLOCK);
        audit->claimed = NEW_ARRAY(pass->arena, atomic_bool, audit->unclaimed);
        add_segment(pass, range_all(record), 0, NULL);
    }
}

static void plan_crcs(void *argument)
{
    Pass *pass = argument;
    pass->crcs = NEW_ARRAY(pass->arena, atomic_uint, pass->count);
    for (size_t i = 0; i < pass->count; i++)
        plan_range(&(Whole){pass, &pass->crcs[i], pass->recipes[i]->size}, range_all(pass->recipes[i]), 1);
    choose_audits(pass, COVERED);
}

static void plan_audits(void *argument)
{
    Pass *pass = argument;
    add_coverage(&(Coverage){pass, 1}, range_all(pass->recipes[0]), 1);
    choose_audits(pass, 0);
}

/* ---- Running ---- */

static void add_to_crc(void *crc, const void *bytes, size_t size)
{
    *(uint32_t *)crc = libdeflate_crc32(*(uint32_t *)crc, bytes, size);
}

typedef struct {
    Pass *pass;
    Reading reading;
} Task;

static bool audit_blocks(Reading *reading, Audit *audit, Range range)
{
    for (uint64_t block = range.offset / BLOCK; block * BLOCK < range.offset + range.size; block++) {
        if (audit->claimed[block] || atomic_exchange(&audit->claimed[block], true))
            continue;
        audit->unclaimed--;
        Range rest = {range.of, block * BLOCK, range.of->size - block * BLOCK};
        uint32_t crc = 0;
        if (!range_stream(reading, range_take(&rest, BLOCK), add_to_crc, &crc))
            return false;
        audit->crc ^= crc_shift(crc, rest.size);
    }
    return true;
}

static bool audit_range(void *context, Range range, double share)
{
    (void)share;
    Task *task = context;
    if (!node_record(range.of))
        return !(range.of->traits & HAS_RECORD) || range_inputs(range, audit_range, task);
    Audit *audit = map_get_at(&task->pass->audit_of, range.of);
    return !audit || audit->unclaimed == 0 || audit_blocks(&task->reading, audit, range);
}

/* The segment that is the task's alone. */
static Segment task_segment(const Pass *pass, size_t index)
{
    size_t low = 0;
    size_t high = pass->segments.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (pass->segments.items[middle].first_task <= index)
            low = middle;
        else
            high = middle;
    }
    Segment own = pass->segments.items[low];
    Range rest = own.range;
    range_take(&rest, (uint64_t)(index - own.first_task) * TASK);
    own.range = range_take(&rest, TASK);
    own.after += rest.size;
    return own;
}

static bool sum_segment(Task *task, Segment segment)
{
    uint32_t crc = 0;
    while (segment.range.size) {
        Range step = range_take(&segment.range, STEP);
        if (!audit_range(task, step, 1) || !range_stream(&task->reading, step, add_to_crc, &crc))
            return false;
    }
    *segment.crc ^= crc_shift(crc, segment.after);
    return true;
}

static void prefetch_task(Task *task, size_t index)
{
    if (index >= task->pass->task_count)
        return;
    Segment segment = task_segment(task->pass, index);
    if (segment.crc || !task->pass->crcs)
        range_prefetch(&task->reading, segment.range);
}

static void run_task(void *context, size_t index)
{
    Pass *pass = context;
    if (pass->failed)
        return;
    /* The cache is left out, or the records behind an entry would go unread. */
    Error error;
    Task task = {pass, {.runtime = pass->parent->runtime, .what = pass->parent->what, .error = &error}};
    size_t lead = kernel_thread_count() + TASKS_AHEAD;
    for (size_t ahead = index ? lead : 0; ahead <= lead; ahead++)
        prefetch_task(&task, index + ahead);
    Segment segment = task_segment(pass, index);
    bool ok = segment.crc ? sum_segment(&task, segment) : audit_range(&task, segment.range, 1);
    if (!reading_end(&task.reading, ok) && !atomic_exchange(&pass->failed, true))
        *pass->parent->error = error;
}

static bool run(Pass *pass, void (*plan)(void *))
{
    Error *error = pass->parent->error;
    pass->arena = arena_new();
    if (!pass->arena)
        return error_set(error, ENOMEM, "out of memory");
    if (!attempt(plan, pass, error))
        return false;
    kernel_parallel_for(pass->task_count, run_task, pass);
    if (pass->failed)
        return false;
    FOR_EACH(audit, pass->audits)
        if ((*audit)->claimed && !record_verify((*audit)->record, (*audit)->crc, error))
            return false;
    return true;
}

bool pass_compute_crcs(const Reading *parent, const Recipe *const *recipes, size_t count, uint32_t *crcs)
{
    Pass pass = {.parent = parent, .recipes = recipes, .count = count};
    bool ok = run(&pass, plan_crcs);
    for (size_t i = 0; ok && i < count; i++)
        crcs[i] = pass.crcs[i];
    arena_free(pass.arena);
    return ok;
}

bool recipe_check_records(Runtime *runtime, const Readable *what, Error *error)
{
    Reading parent = {.runtime = runtime, .what = what, .error = error};
    Pass pass = {.parent = &parent, .recipes = &what->recipe, .count = 1};
    bool ok = run(&pass, plan_audits);
    arena_free(pass.arena);
    return ok;
}

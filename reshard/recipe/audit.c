#include "reshard/recipe/audit.h"

#include <errno.h>

#include "reshard/base/map.h"
#include "reshard/recipe/runtime.h"
#include "reshard/recipe/sums.h"
#include "reshard/recipe/tasks.h"

struct Audit {
    Arena *arena;
    Sums *sums;
    Readable what;
    Map sum_of;  /* by Record */
    Tasks tasks; /* a segment for each of those */
};

/* ---- Choosing records ---- */

Audit *audit_new(Arena *arena, Sums *sums)
{
    Audit *audit = NEW(arena, Audit);
    *audit = (Audit){.arena = arena, .sums = sums};
    return audit;
}

void audit_include(Audit *audit, Record *record)
{
    if (record->verified || map_get_at(&audit->sum_of, record))
        return;
    Sum *sum = sums_hold(audit->arena, audit->sums, record);
    map_set_at(audit->arena, &audit->sum_of, record, sum);
    tasks_add(audit->arena, &audit->tasks, (Segment){range_all(&record->node), .subject = sum});
}

static bool include_visited(void *audit, Range range, double share)
{
    (void)share;
    audit_include(audit, node_record(range.of));
    return true;
}

typedef struct {
    Arena *arena;
    Sums *sums;
    Range range;
    Audit *audit;
} Opening;

static void open_audit(void *argument)
{
    Opening *opening = argument;
    opening->audit = audit_new(opening->arena, opening->sums);
    opening->audit->what.recipe = opening->range.of;
    range_records(opening->range, include_visited, opening->audit);
}

static Audit *open_range(Sums *sums, Range range, Error *error)
{
    Opening opening = {arena_new(), sums, range, NULL};
    if (!opening.arena || !runtime_plain())
        error_set(error, ENOMEM, "out of memory");
    else if (attempt(open_audit, &opening, error))
        return opening.audit;
    arena_free(opening.arena);
    return NULL;
}

Audit *audit_open(Sums *sums, const Recipe *recipe, Error *error)
{
    return open_range(sums, range_all(recipe), error);
}

void audit_close(Audit *audit)
{
    if (audit)
        arena_free(audit->arena);
}

/* ---- Summing ---- */

/* Records are bytes as they are stored, so they need no device. */
static Reading plain_reading(const Audit *audit, Error *error)
{
    return (Reading){.runtime = runtime_plain(), .what = &audit->what, .error = error};
}

typedef struct {
    const Audit *audit;
    Reading *reading;
} Summing;

static bool sum_visited(void *context, Range range, double share)
{
    (void)share;
    const Summing *summing = context;
    Sum *sum = map_get_at(&summing->audit->sum_of, range.of);
    return !sum || sum_add(summing->reading, sum, range, false);
}

bool audit_before_read(const Audit *audit, Reading *reading, Range range)
{
    return !audit->sum_of.count || range_records(range, sum_visited, &(Summing){audit, reading});
}

bool audit_range(Audit *audit, uint64_t offset, uint64_t size, Error *error)
{
    if (!audit->sum_of.count)
        return true;
    Reading reading = plain_reading(audit, error);
    Range range = {audit->what.recipe, offset, size};
    range_prefetch(&reading, range);
    return reading_end(&reading, audit_before_read(audit, &reading, range));
}

static void prefetch_rest(Reading *reading, Segment segment)
{
    if (sum_lacks(segment.subject, segment.range))
        range_prefetch(reading, segment.range);
}

static bool sum_rest(void *context, Reading *reading, Segment segment)
{
    (void)context;
    return sum_add(reading, segment.subject, segment.range, true);
}

bool audit_conclude(const Audit *audit, const Reading *parent)
{
    if (!tasks_run(&audit->tasks, parent, prefetch_rest, sum_rest, NULL))
        return false;
    FOR_EACH(segment, audit->tasks.segments)
        if (!record_verify(node_record(segment->range.of), sum_value(segment->subject), parent->error))
            return false;
    return true;
}

bool audit_finish(Audit *audit, Error *error)
{
    Reading parent = plain_reading(audit, error);
    return audit_conclude(audit, &parent);
}

static bool audit_whole(Sums *sums, Range range, Error *error)
{
    Audit *audit = open_range(sums, range, error);
    bool sound = audit && audit_finish(audit, error);
    audit_close(audit);
    return sound;
}

bool audit_recipe(Sums *sums, const Recipe *recipe, Error *error)
{
    return audit_whole(sums, range_all(recipe), error);
}

void audit_explain(Audit *audit, uint64_t offset, uint64_t size, Error *error)
{
    Error damage;
    if (!audit_whole(audit->sums, (Range){audit->what.recipe, offset, size}, &damage) && damage.code == EIO)
        *error = damage;
}

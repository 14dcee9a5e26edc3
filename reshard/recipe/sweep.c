#include "reshard/recipe/sweep.h"

#include <unistd.h>

enum {
    GLANCE = 64 << 10, /* the least that Linux reads around a page fault */
    NEXT_GLANCES = 4,  /* prefetched for each one that is seen */
    LEAST_GLANCES = 6, /* before what lies between them is prefetched */
    LEAD = 32 << 20,
};

static Sweep *find_sweep(Sweeps *sweeps, const Recipe *recipe)
{
    for (Sweep *sweep = sweeps->of_files; sweep < sweeps->of_files + SWEEPS; sweep++)
        if (sweep->recipe == recipe && sweep->size == recipe->size)
            return sweep;
    Sweep *oldest = &sweeps->of_files[sweeps->begun++ % SWEEPS];
    *oldest = (Sweep){recipe, recipe->size, .credit = LEAD};
    return oldest;
}

/* ---- Glances. A file's tensors are the parts of its recipe. ---- */

static bool note_first_part(void *first, Range part, double share)
{
    (void)share;
    *(Range *)first = part;
    return false;
}

/* A fault reads as much before its page as after. A file that passes through is all one part. */
static bool may_hold_a_start(Range range)
{
    Range first = range;
    range_inputs(range, note_first_part, &first);
    return first.size < range.size || first.of->size == range.of->size;
}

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
    range_inputs((Range){sweep->recipe, next.position, sweep->size - next.position}, add_glance, &next);
    sweep->glanced_to = next.position;
    return next;
}

static void prefetch_glances(Reading *reading, const Glances *next, Range last)
{
    uint64_t reach = last.size / 2 + (uint64_t)getpagesize();
    for (size_t i = 0; i < next->count; i++) {
        uint64_t start = next->starts[i] - MIN(reach, next->starts[i]);
        range_prefetch(reading, (Range){last.of, start, MIN(2 * reach, last.of->size - start)});
    }
}

/* ---- The gaps between them ---- */

/* Only a loader that comes back for the gaps earns credit, so one that takes a rank's slice of each tensor
 * gets none. It earns a little more than it reads, to regain its lead after a jump. */
static void follow(Sweep *sweep, Range range)
{
    sweep->credit = MIN(sweep->credit + range.size + range.size / 4, LEAD);
    if (range.offset > sweep->fetched_to || range.offset + 2 * (uint64_t)LEAD < sweep->fetched_to)
        sweep->fetched_to = range.offset;
}

static Range next_gaps(Sweep *sweep, uint64_t position)
{
    uint64_t end = MAX(MIN(sweep->furthest, position + LEAD), sweep->fetched_to);
    Range gaps = {sweep->recipe, sweep->fetched_to, MIN(end - sweep->fetched_to, sweep->credit)};
    if (sweep->glances < LEAST_GLANCES || gaps.size < 4 * BAND)
        gaps.size = 0;
    sweep->fetched_to += gaps.size;
    sweep->credit -= gaps.size;
    return gaps;
}

void sweeps_notice(Sweeps *sweeps, Reading *reading, Range range)
{
    if (range.size < GLANCE)
        return;
    pthread_mutex_lock(&sweeps->lock);
    Sweep *sweep = find_sweep(sweeps, range.of);
    bool is_glance = range.offset > sweep->furthest + BAND && may_hold_a_start(range);
    sweep->furthest = MAX(sweep->furthest, range.offset + range.size);
    Glances next = {0};
    if (is_glance) {
        sweep->last_glance = range.offset;
        if (sweep->glances++)
            next = next_glances(sweep);
        else
            sweep->fetched_to = range.offset;
    } else if (range.offset < sweep->last_glance) {
        follow(sweep, range);
    }
    Range gaps = next_gaps(sweep, range.offset);
    pthread_mutex_unlock(&sweeps->lock);

    prefetch_glances(reading, &next, range);
    range_prefetch(reading, gaps);
}

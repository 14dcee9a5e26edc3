#include "reshard/recipe/sweep.h"

#include <unistd.h>

enum {
    GLANCE = 64 << 10, /* the least that Linux reads around a page fault */
    LEAST_GLANCES = 6, /* before what lies between them is prefetched */
    LEAD = 32 << 20,
};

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

static Glances starts_after(const Recipe *file, uint64_t position)
{
    Glances next = {.position = position};
    range_inputs((Range){file, position, file->size - position}, add_glance, &next);
    return next;
}

/* The start of a file's first tensor comes with its header, so the first glance is at the second. */
static uint64_t first_gap(uint64_t read_to, Range glance)
{
    return starts_after(glance.of, read_to).starts[0] >= glance.offset ? read_to : glance.offset;
}

static void next_glances(Sweep *sweep, Range last, Range glances[NEXT_GLANCES])
{
    const Recipe *file = last.of;
    Glances next = starts_after(file, MAX(sweep->glanced_to, sweep->furthest));
    sweep->glanced_to = next.position;
    uint64_t reach = last.size / 2 + (uint64_t)getpagesize();
    for (size_t i = 0; i < next.count; i++) {
        uint64_t start = next.starts[i] - MIN(reach, next.starts[i]);
        glances[i] = (Range){file, start, MIN(2 * reach, file->size - start)};
    }
}

/* ---- The gaps between them ---- */

/* Only a loader that comes back for the gaps gets more of them, so one that takes a rank's slice of each
 * tensor does not. It gets a little more than it reads, to regain its lead after a jump. */
static void follow(Sweep *sweep, Range range)
{
    sweep->unread -= MIN(range.size + range.size / 4, sweep->unread);
    if (range.offset > sweep->fetched_to || range.offset + 2 * (uint64_t)LEAD < sweep->fetched_to)
        sweep->fetched_to = range.offset;
}

static Range next_gaps(Sweep *sweep, Range last, uint64_t most)
{
    uint64_t end = MAX(MIN(sweep->furthest, last.offset + LEAD), sweep->fetched_to);
    Range gaps = {last.of, sweep->fetched_to, MIN(end - sweep->fetched_to, MIN(LEAD - sweep->unread, most))};
    if (sweep->glances < LEAST_GLANCES || gaps.size < 4 * BAND)
        gaps.size = 0;
    sweep->fetched_to += gaps.size;
    sweep->unread += gaps.size;
    return gaps;
}

void sweep_notice(Sweep *sweep, Range range, uint64_t most, Forecast *forecast)
{
    if (range.size < GLANCE)
        return;
    uint64_t read_to = sweep->furthest;
    bool is_glance = range.offset > read_to + BAND && may_hold_a_start(range);
    sweep->furthest = MAX(sweep->furthest, range.offset + range.size);
    if (is_glance) {
        sweep->last_glance = range.offset;
        if (sweep->glances++)
            next_glances(sweep, range, forecast->glances);
        else
            sweep->fetched_to = first_gap(read_to, range);
    } else if (range.offset < sweep->last_glance) {
        follow(sweep, range);
    }
    forecast->gaps = next_gaps(sweep, range, most);
}

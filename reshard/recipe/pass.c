/* One pass over recipes, on all cores, that finds their CRCs and verifies the source records they cover.
 *
 * A CRC is the exclusive or of its pieces' shifted CRCs, so pieces may finish in any order.
 *
 * The CRC of a recipe that covers a record is proof that the record was sound, even when it comes from the
 * cache. A record that several recipes cover only together, as Q, K and V do a fused weight, has no such
 * proof: their CRCs may have been found one at a time. Such a record gets a note of its own.
 */
#include <errno.h>

#include "reshard/base/map.h"
#include "reshard/recipe/sums.h"
#include "reshard/recipe/tasks.h"

/* The share of strided runs that falls on one record is an estimate, so verify what is nearly covered too. */
#define COVERED 0.8

/* How many of a record's bytes the recipes read. */
typedef struct {
    Record *record;
    double *in_all; /* one number for all Records that have the same Sum */
    double in_one;  /* by the recipe at `last` */
    size_t last;
    bool is_covered_by_one;
    bool is_proven;
} Use;

typedef struct {
    Reading *parent;
    Arena *arena;
    Sums *sums;
    const Recipe *const *recipes;
    size_t wanted, count;
    atomic_uint *crcs;

    size_t index;       /* of the recipe that is being planned */
    uint64_t remaining; /* of its bytes */
    VECTOR(Use *) uses;
    Map use_of;   /* by Record */
    Map total_of; /* by Sum */

    Tasks tasks;
    Audit *audit;
    VECTOR(const Record *) to_note;
} Pass;

/* ---- Planning ---- */

static bool covers(double bytes, const Record *record)
{
    return bytes >= COVERED * (double)record->node.size;
}

static Use *use_of(Pass *pass, Record *record)
{
    Use *use = map_get_at(&pass->use_of, record);
    if (use)
        return use;
    const Sum *sum = sums_hold(pass->arena, pass->sums, record);
    if (!map_get_at(&pass->total_of, sum))
        map_set_at(pass->arena, &pass->total_of, sum, NEW(pass->arena, double));
    use = NEW(pass->arena, Use);
    *use = (Use){.record = record, .in_all = map_get_at(&pass->total_of, sum)};
    map_set_at(pass->arena, &pass->use_of, record, use);
    PUSH(pass->arena, pass->uses, use);
    return use;
}

static bool count_use(void *context, Range range, double share)
{
    Pass *pass = context;
    Use *use = use_of(pass, node_record(range.of));
    double bytes = share * (double)range.size;
    *use->in_all += bytes;
    use->in_one = (use->last == pass->index ? use->in_one : 0) + bytes;
    use->last = pass->index;
    if (covers(use->in_one, use->record)) {
        use->is_covered_by_one = true;
        use->is_proven |= pass->index >= pass->wanted;
    }
    return true;
}

/* A record that is taken whole is not read: it keeps the CRC that shows its damage. */
static bool plan_range(void *context, Range range, double share)
{
    (void)share;
    Pass *pass = context;
    if (range.of->kind->verbatim && !node_record(range.of))
        return range_inputs(range, plan_range, pass);
    pass->remaining -= range.size;
    atomic_uint *crc = &pass->crcs[pass->index];
    uint32_t known;
    if (range_known_crc(range, &known)) {
        *crc ^= crc_shift(known, pass->remaining);
        return true;
    }
    if (pass->index < pass->wanted)
        tasks_add(pass->arena, &pass->tasks, (Segment){range, pass->remaining, .subject = crc});
    return range_records(range, count_use, pass);
}

static bool is_noted(const Pass *pass, const Record *record)
{
    uint32_t noted;
    return crc_recall(pass->parent, &record->node, &noted) && noted == record->crc;
}

static void plan(void *argument)
{
    Pass *pass = argument;
    pass->crcs = NEW_ARRAY(pass->arena, atomic_uint, pass->count);
    for (; pass->index < pass->count; pass->index++) {
        pass->remaining = pass->recipes[pass->index]->size;
        plan_range(pass, range_all(pass->recipes[pass->index]), 1);
    }
    pass->audit = audit_new(pass->arena, pass->sums);
    FOR_EACH(each, pass->uses) {
        const Use *use = *each;
        if (use->is_proven || !covers(*use->in_all, use->record))
            continue;
        if (!use->is_covered_by_one) {
            if (!pass->wanted && is_noted(pass, use->record))
                continue;
            PUSH(pass->arena, pass->to_note, use->record);
        }
        audit_include(pass->audit, use->record);
    }
}

/* ---- Running ---- */

static void prefetch_segment(Reading *reading, Segment segment)
{
    range_prefetch(reading, segment.range);
}

static bool sum_segment(void *audit, Reading *reading, Segment segment)
{
    uint32_t crc = 0;
    while (segment.range.size) {
        Range step = range_take(&segment.range, STEP);
        if (!audit_before_read(audit, reading, step) || !range_add_to_crc(reading, step, &crc))
            return false;
    }
    *(atomic_uint *)segment.subject ^= crc_shift(crc, segment.after);
    return true;
}

bool pass_compute_crcs(Reading *parent, const Recipe *const *recipes, size_t wanted, size_t count,
                       uint32_t *crcs)
{
    Pass pass = {parent, arena_new(), sums_new(), recipes, wanted, .count = count};
    bool ok = ((pass.arena && pass.sums) || error_set(parent->error, ENOMEM, "out of memory")) &&
              attempt(plan, &pass, parent->error) &&
              tasks_run(&pass.tasks, parent, prefetch_segment, sum_segment, pass.audit) &&
              audit_conclude(pass.audit, parent);
    for (size_t i = 0; ok && i < wanted; i++)
        crcs[i] = pass.crcs[i];
    for (size_t i = 0; ok && i < pass.to_note.count; i++)
        crc_note_record(parent, pass.to_note.items[i]);
    arena_free(pass.arena);
    sums_free(pass.sums);
    return ok;
}

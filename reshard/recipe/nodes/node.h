/* What every kind of recipe has in common. Private to this folder.
 *
 * A kind's own struct begins with a Recipe. Ranges passed to a kind are never empty, and lie within the node.
 */
#pragma once

#include <sys/param.h>

#include "reshard/cache/hash.h"
#include "reshard/recipe/reading.h"

typedef struct {
    const Recipe *of;
    uint64_t offset;
    uint64_t size;
} Range;

/* `share` is the part of the range that is really used: below 1 where it stands for strided runs. Returning
 * false ends the walk. */
typedef bool Visit(void *context, Range range, double share);

typedef struct {
    const char *name; /* goes into cache keys: change it when the kind's bytes change */
    bool verbatim;    /* its bytes are just those of its inputs, in order */

    bool (*read)(Reading *reading, Range range, Output *out);

    /* The others may be NULL. */

    /* Visits what the range is made from. */
    bool (*inputs)(Range range, Visit *visit, void *context);

    /* Hashes what, beside its inputs and the range, determines the bytes. */
    void (*describe)(Range range, Hash *hash);

    /* If the range is a copy of a range of one input, turns it into that. */
    bool (*narrow)(Range *range);

    /* If the first rows of `part`, at most `rows`, are strided runs of one input, turns it into those and
     * returns their number; else returns 0. */
    size_t (*narrow_rows)(RowPart *part, size_t rows);

    /* If the range is strided runs that all lie in memory, describes them; else leaves `in` without parts. */
    bool (*window)(Reading *reading, Range range, KernelInput *in);

    /* The CRC-32 of the range, if it follows without reading a source. */
    bool (*known_crc)(Range range, uint32_t *crc);

    /* Replaces the default, which is to prefetch all inputs. */
    void (*prefetch)(Reading *reading, Range range);
} Kind;

/* Traits, which a node inherits from its inputs. */
enum {
    HAS_SOURCE = 1,
    HAS_RECORD = 2,
    IS_COMPUTED = 4,
    IS_UNSETTLED = 8, /* a source could change without its times showing it */
    WANTS_BANDS = 16, /* a short range costs nearly as much as a BAND, or leaves cores idle */
    IS_STRIDED = 32,  /* it has rows made of runs */
    IS_COSTLY = 64,   /* computing it takes far longer than writing it to a disk */
};

struct Recipe {
    const Kind *kind;
    uint64_t size;
    uint16_t depth;
    uint16_t flags;
};

/* ---- Making nodes; these refuse ---- */

void *node_new(Arena *arena, size_t struct_size, const Kind *kind, uint64_t size);
#define NEW_NODE(arena, type, kind, size) ((type *)node_new((arena), sizeof(type), (kind), (size)))

/* Declares `input` an input of `node`, and returns it. */
const Recipe *node_adopt(Recipe *node, const Recipe *input);

uint64_t size_sum(uint64_t a, uint64_t b);
uint64_t size_product(uint64_t a, uint64_t b);
void require_range(const Recipe *recipe, uint64_t offset, uint64_t size);

/* ---- Reading ranges, which may be empty ---- */

static inline Range range_all(const Recipe *recipe)
{
    return (Range){recipe, 0, recipe->size};
}

/* How many of the first `rows` rows of `part` end within `room` bytes of its start. */
static inline size_t rows_within(RowPart part, size_t rows, uint64_t room)
{
    return part.run > room ? 0 : part.stride ? MIN(rows, (room - part.run) / part.stride + 1) : rows;
}

/* Splits off the first `size` bytes, or as many as there are. */
static inline Range range_take(Range *range, uint64_t size)
{
    Range head = {range->of, range->offset, MIN(size, range->size)};
    range->offset += head.size;
    range->size -= head.size;
    return head;
}

static inline bool range_read(Reading *reading, Range range, Output *out)
{
    return range.size == 0 || range.of->kind->read(reading, range, out);
}

static inline bool range_inputs(Range range, Visit *visit, void *context)
{
    return range.size == 0 || !range.of->kind->inputs || range.of->kind->inputs(range, visit, context);
}

bool range_copy(Reading *reading, Range range, void *out);

/* The same bytes, at the deepest node that holds them all. */
Range range_narrow(Range range);

/* Passes the range to `consume` in pieces, a step at a time. */
typedef void Consume(void *context, const void *bytes, size_t size);
bool range_stream(Reading *reading, Range range, Consume *consume, void *context);

/* Asks storage for the source bytes behind a range; the second is the same as a Visit. */
void range_prefetch(Reading *reading, Range range);
bool prefetch_visited(void *reading, Range range, double share);

/* A Visit that reads each range into the Destination that is its context. */
typedef struct {
    Reading *reading;
    Output *out;
} Destination;

bool read_visited(void *context, Range range, double share);

/* The `read` of verbatim kinds, and the `prefetch` of kinds whose inputs are seldom needed. */
bool read_inputs(Reading *reading, Range range, Output *out);
void prefetch_nothing(Reading *reading, Range range);

/* For kinds that make whole items of `item` bytes, at most SHORTEST_PIECE: reads any range, even one that
 * cuts items, through calls for at most `batch` of them. Each call has its own scratch scope. */
typedef bool Produce(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out);
bool read_items(Reading *reading, Range range, Output *out, size_t item, size_t batch, Produce *produce);

/* The range of `input` that holds the items which `range` touches, at `input_item` bytes for each `item`. */
Range range_of_items(Range range, uint64_t item, const Recipe *input, uint64_t input_item);

/* ---- leaf.c ---- */

Source *node_source(const Recipe *node); /* NULL for other kinds */

/* Stores where the range lies in memory, of which `used` bytes will be touched; NULL if it is not in one
 * piece. */
bool range_locate(Reading *reading, Range range, uint64_t used, const char **bytes);

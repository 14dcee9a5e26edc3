#include "reshard/recipe/nodes/node.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_DEPTH = 100 };

uint64_t recipe_size(const Recipe *recipe)
{
    return recipe->size;
}

static uint64_t checked_size(bool overflowed, uint64_t size)
{
    if (overflowed || size > INT64_MAX)
        refuse("a tensor or file is too large: its size does not fit in 63 bits");
    return size;
}

uint64_t size_sum(uint64_t a, uint64_t b)
{
    return checked_size(a + b < a, a + b);
}

uint64_t size_product(uint64_t a, uint64_t b)
{
    uint64_t product;
    bool overflowed = __builtin_mul_overflow(a, b, &product);
    return checked_size(overflowed, product);
}

void require_range(const Recipe *recipe, uint64_t offset, uint64_t size)
{
    if (offset > recipe->size || size > recipe->size - offset)
        refuse("%" PRIu64 " bytes at offset %" PRIu64 " lie outside data of %" PRIu64 " bytes", size, offset,
               recipe->size);
}

KernelFloat kernel_float(const DType *dtype)
{
    if (!dtype_is_computable(dtype))
        refuse("cannot compute with %s: only with float32, float16 and bfloat16", dtype->name);
    if (dtype == FLOAT32)
        return KERNEL_FP32;
    return dtype == FLOAT16 ? KERNEL_FP16 : KERNEL_BF16;
}

void *node_new(Arena *arena, size_t struct_size, const Kind *kind, uint64_t size)
{
    Recipe *node = arena_alloc(arena, 1, struct_size);
    node->kind = kind;
    node->size = checked_size(false, size);
    return node;
}

const Recipe *node_adopt(Recipe *node, const Recipe *input)
{
    if (input->depth >= MAX_DEPTH)
        refuse("a tensor is derived through more than %d steps", MAX_DEPTH);
    node->depth = MAX(node->depth, input->depth + 1);
    node->flags |= input->flags;
    return input;
}

bool range_copy(Reading *reading, Range range, void *out)
{
    Output flat = output_into(out);
    return range_read(reading, range, &flat);
}

Range range_narrow(Range range)
{
    while (range.size && range.of->kind->narrow && range.of->kind->narrow(&range))
        continue;
    return range;
}

bool range_stream(Reading *reading, Range range, Consume *consume, void *context)
{
    while (range.size) {
        SCRATCH_SCOPE;
        Range step = range_take(&range, STEP);
        Output out;
        if (!reading_goes_on(reading) || !output_open(&out, step.size, reading->error) ||
            !range_read(reading, step, &out))
            return false;
        for (int i = 0; i < out.count; i++)
            consume(context, out.pieces[i].iov_base, out.pieces[i].iov_len);
    }
    return true;
}

bool prefetch_visited(void *reading, Range range, double share)
{
    (void)share;
    range_prefetch(reading, range);
    return true;
}

void range_prefetch(Reading *reading, Range range)
{
    if (range.size == 0 || !(range.of->flags & HAS_SOURCE))
        return;
    if (range.of->kind->prefetch)
        range.of->kind->prefetch(reading, range);
    else
        range_inputs(range, prefetch_visited, reading);
}

void prefetch_nothing(Reading *reading, Range range)
{
    (void)reading;
    (void)range;
}

bool read_visited(void *context, Range range, double share)
{
    (void)share;
    Destination *to = context;
    return range_read(to->reading, range, to->out);
}

bool read_inputs(Reading *reading, Range range, Output *out)
{
    return range_inputs(range, read_visited, &(Destination){reading, out});
}

bool read_items(Reading *reading, Range range, Output *out, size_t item, size_t batch, Produce *produce)
{
    while (range.size) {
        SCRATCH_SCOPE;
        uint64_t first = range.offset / item;
        size_t skip = range.offset % item;
        if (skip == 0 && range.size >= item) {
            size_t count = MIN(range.size / item, batch);
            if (!produce(reading, range.of, first, count, output_reserve(out, count * item)))
                return false;
            range_take(&range, count * item);
        } else {
            char *whole = scratch_take(item, reading->error);
            if (!whole || !produce(reading, range.of, first, 1, whole))
                return false;
            size_t size = range_take(&range, item - skip).size;
            memcpy(output_reserve(out, size), whole + skip, size);
        }
    }
    return true;
}

Range range_of_items(Range range, uint64_t item, const Recipe *input, uint64_t input_item)
{
    uint64_t first = range.offset / item;
    uint64_t end = howmany(range.offset + range.size, item);
    return (Range){input, first * input_item, (end - first) * input_item};
}

/* Copies of one tensor as one: checked to be equal, summed or averaged. */
#include <errno.h>
#include <string.h>

#include "reshard/recipe/nodes/crc.h"
#include "reshard/recipe/nodes/input.h"

enum { MAX_COPIES = 65536 };

typedef struct {
    Recipe node;
    const char *label;
    Combine how;
    KernelFloat type;
    KernelReduction reduction;
    size_t count;
    const Recipe *copies[];
} Copies;

static bool visit_copies(Range range, Visit *visit, void *context)
{
    const Copies *self = (const Copies *)range.of;
    for (size_t i = 0; i < self->count; i++)
        if (!visit(context, (Range){self->copies[i], range.offset, range.size}, 1))
            return false;
    return true;
}

typedef struct {
    const char *expected;
    bool differs;
} Comparison;

static void compare(void *context, const void *bytes, size_t size)
{
    Comparison *comparison = context;
    comparison->differs |= memcmp(comparison->expected, bytes, size) != 0;
    comparison->expected += size;
}

static bool equal_read(Reading *reading, Range range, Output *out)
{
    const Copies *self = (const Copies *)range.of;
    char *first = output_reserve(out, range.size);
    if (!range_copy(reading, (Range){self->copies[0], range.offset, range.size}, first))
        return false;
    for (size_t i = 1; i < self->count; i++) {
        Comparison comparison = {first, false};
        if (!range_stream(reading, (Range){self->copies[i], range.offset, range.size}, compare, &comparison))
            return false;
        if (comparison.differs && self->how == COMBINE_CHECKED)
            return error_set(reading->error, EIO, "%s", self->label);
        if (comparison.differs)
            return error_set(reading->error, EIO,
                             "the replicas of %s should be equal, but replica %zu differs from replica 0; "
                             "replicas=first takes the first, replicas=mean averages them",
                             self->label, i);
    }
    return true;
}

static bool equal_crc(Range range, uint32_t *crc)
{
    const Copies *self = (const Copies *)range.of;
    for (size_t i = 0; i < self->count; i++) {
        uint32_t own;
        if (!range_known_crc((Range){self->copies[i], range.offset, range.size}, &own) ||
            (i > 0 && own != *crc))
            return false;
        *crc = own;
    }
    return true;
}

static const Kind equal_kind = {
    .name = "equal",
    .read = equal_read,
    .inputs = visit_copies,
    .known_crc = equal_crc,
};

static bool reduce_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    const Copies *self = (const Copies *)node;
    size_t item = kernel_float_size(self->type);
    KernelInput *inputs = scratch_take(self->count * sizeof *inputs, reading->error);
    if (!inputs)
        return false;
    for (size_t i = 0; i < self->count; i++)
        if (!input_from_range(reading, (Range){self->copies[i], first * item, count * item}, &inputs[i]))
            return false;
    bool ok = kernel_reduce(reading_device(reading), out, inputs, self->count, self->type, self->reduction);
    return reading_ran_kernel(reading, ok, count * item);
}

static bool reduce_read(Reading *reading, Range range, Output *out)
{
    const Copies *self = (const Copies *)range.of;
    size_t item = kernel_float_size(self->type);
    return read_items(reading, range, out, item, STEP / item / self->count, reduce_items);
}

static bool reduce_inputs(Range range, Visit *visit, void *context)
{
    size_t item = kernel_float_size(((const Copies *)range.of)->type);
    return visit_copies(range_of_items(range, item, range.of, item), visit, context);
}

static void reduce_describe(Range range, Hash *hash)
{
    const Copies *self = (const Copies *)range.of;
    hash_number(hash, self->type);
    hash_number(hash, self->reduction);
}

static const Kind reduce_kind = {
    .name = "reduce",
    .read = reduce_read,
    .inputs = reduce_inputs,
    .describe = reduce_describe,
};

const Recipe *recipe_combine(Arena *arena, Combine how, const Recipe *const *copies, size_t count,
                             const DType *dtype, const char *label)
{
    if (count == 0 || count > MAX_COPIES)
        refuse("%s has %zu copies; from 1 to %d can be combined", label, count, MAX_COPIES);
    if (count == 1)
        return copies[0];
    const Kind *kind = combine_compares(how) ? &equal_kind : &reduce_kind;
    Copies *self = node_new(arena, sizeof(Copies) + count * sizeof(Recipe *), kind, copies[0]->size);
    self->label = arena_strdup(arena, label);
    self->how = how;
    self->count = count;
    for (size_t i = 0; i < count; i++) {
        if (copies[i]->size != self->node.size)
            refuse("the copies of %s differ in size", label);
        self->copies[i] = node_adopt(&self->node, copies[i]);
    }
    if (!combine_compares(how)) {
        self->node.flags |= IS_COMPUTED;
        self->type = kernel_float(dtype);
        self->reduction = how == COMBINE_SUM ? KERNEL_SUM : KERNEL_MEAN;
        if (self->node.size % dtype->size)
            refuse("%s is not a whole number of %s elements", label, dtype->name);
    }
    return &self->node;
}

/* Quantized values and their scales. Both rest on each group's largest magnitude, which is found once. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "reshard/recipe/input.h"
#include "reshard/recipe/once.h"

/* A magnitude has no sign, so that bit marks a Once that holds one. */
#define KNOWN 0x80000000U

typedef struct {
    const Recipe *input;
    const char *label;
    KernelQuant quant;
    uint64_t count;
    uint64_t elements;      /* in a group */
    _Atomic(Once *) absmax; /* one for each group; made by the first read */
} Groups;

/* The values, or the scales. */
typedef struct {
    Recipe node;
    Groups *groups;
} Result;

static Groups *groups_of(const Recipe *node)
{
    return ((const Result *)node)->groups;
}

static size_t element_size(const Groups *groups)
{
    return kernel_float_size(groups->quant.type);
}

static uint64_t group_bytes(const Groups *groups)
{
    return groups->elements * element_size(groups);
}

static size_t values_per_byte(const Groups *groups)
{
    return groups->quant.scheme == KERNEL_ROWWISE && groups->quant.bits == 4 ? 2 : 1;
}

static size_t scale_size(const Groups *groups)
{
    return groups->quant.scheme == KERNEL_ROWWISE ? sizeof(uint16_t) : sizeof(float);
}

static Once *absmax_table(Groups *groups, Error *error)
{
    Once *table = groups->absmax;
    if (table)
        return table;
    Once *fresh = calloc(groups->count, sizeof *fresh);
    if (!fresh) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    if (atomic_compare_exchange_strong(&groups->absmax, &table, fresh))
        return fresh;
    free(fresh);
    return table;
}

static bool measure(Reading *reading, const Groups *groups, uint64_t first, size_t count, float *absmax)
{
    memset(absmax, 0, count * sizeof *absmax);
    Range rest = {groups->input, first * group_bytes(groups), count * group_bytes(groups)};
    while (rest.size) {
        SCRATCH_SCOPE;
        uint64_t element = rest.offset / element_size(groups);
        KernelInput in;
        if (!input_from_range(reading, range_take(&rest, STEP), &in))
            return false;
        bool ok =
            kernel_absmax(reading_device(reading), absmax + (element / groups->elements - first), &in,
                          groups->quant.type, (KernelGroups){groups->elements, element % groups->elements});
        if (!reading_ran_kernel(reading, ok, 0))
            return false;
    }
    return reading_check(reading);
}

/* Measures the group at `first`, which the caller has claimed, and as many of the next as are unclaimed. */
static bool measure_claimed(Reading *reading, Groups *groups, uint64_t first, size_t most, float *absmax)
{
    Once *table = groups->absmax + first;
    size_t count = 1;
    while (count < most && once_try_claim(&table[count]))
        count++;
    bool ok = measure(reading, groups, first, count, absmax);
    for (size_t i = 0; i < count; i++) {
        unsigned bits;
        memcpy(&bits, &absmax[i], sizeof bits);
        table[i] = ok ? bits | KNOWN : ONCE_OPEN;
    }
    once_wake();
    return ok;
}

/* The largest magnitudes of `count` groups, in scratch memory; NULL on failure. */
static const float *find_absmax(Reading *reading, Groups *groups, uint64_t first, size_t count)
{
    Once *table = absmax_table(groups, reading->error);
    float *absmax = table ? scratch_take(count * sizeof *absmax, reading->error) : NULL;
    for (size_t i = 0; absmax && i < count; i++) {
        if (once_claim(&table[first + i]) &&
            !measure_claimed(reading, groups, first + i, count - i, absmax + i))
            return NULL;
        unsigned bits = table[first + i] & ~KNOWN;
        memcpy(&absmax[i], &bits, sizeof bits);
        if (!kernel_can_quantize(groups->quant, absmax[i])) {
            error_set(reading->error, EIO,
                      "%s cannot be quantized: its %s %" PRIu64
                      " holds a NaN, an infinity or a value too large "
                      "to scale; read it without quant=",
                      groups->label, groups->quant.scheme == KERNEL_ROWWISE ? "row" : "group", first + i);
            return NULL;
        }
    }
    return absmax;
}

static bool values_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    Groups *groups = groups_of(node);
    uint64_t element = first * values_per_byte(groups);
    size_t elements = count * values_per_byte(groups);
    KernelGroups window = {groups->elements, element % groups->elements};
    const float *absmax =
        find_absmax(reading, groups, element / groups->elements, kernel_group_count(window, elements));
    Range weights = {groups->input, element * element_size(groups), elements * element_size(groups)};
    KernelInput in;
    if (!absmax || !input_from_range(reading, weights, &in))
        return false;
    bool ok = kernel_quantize(reading_device(reading), out, &in, groups->quant, window, absmax);
    return reading_ran_kernel(reading, ok, count);
}

static size_t input_per_byte(const Groups *groups)
{
    return element_size(groups) * values_per_byte(groups);
}

static bool values_read(Reading *reading, Range range, Output *out)
{
    return read_items(reading, range, out, 1, STEP / input_per_byte(groups_of(range.of)), values_items);
}

static bool values_inputs(Range range, Visit *visit, void *context)
{
    const Groups *groups = groups_of(range.of);
    return visit(context,
                 range_of_items(range, range.of->size / groups->count, groups->input, group_bytes(groups)),
                 1);
}

/* Only the range's own weights: asking for a large group again with each of its parts would be quadratic. */
static void values_prefetch(Reading *reading, Range range)
{
    const Groups *groups = groups_of(range.of);
    range_prefetch(reading, range_of_items(range, 1, groups->input, input_per_byte(groups)));
}

static bool scales_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    Groups *groups = groups_of(node);
    const float *absmax = find_absmax(reading, groups, first, count);
    if (!absmax)
        return false;
    for (size_t i = 0; i < count; i++) {
        char *place = (char *)out + i * scale_size(groups);
        if (groups->quant.scheme == KERNEL_ROWWISE)
            memcpy(place, &(uint16_t){kernel_rowwise_scale(groups->quant, absmax[i])}, sizeof(uint16_t));
        else
            memcpy(place, &(float){kernel_groupwise_scale(groups->quant, absmax[i])}, sizeof(float));
    }
    return reading_ran_kernel(reading, true, count * scale_size(groups));
}

static bool scales_read(Reading *reading, Range range, Output *out)
{
    const Groups *groups = groups_of(range.of);
    return read_items(reading, range, out, scale_size(groups), howmany(STEP, group_bytes(groups)),
                      scales_items);
}

static bool scales_inputs(Range range, Visit *visit, void *context)
{
    const Groups *groups = groups_of(range.of);
    return visit(context, range_of_items(range, scale_size(groups), groups->input, group_bytes(groups)), 1);
}

static void result_describe(Range range, Hash *hash)
{
    const Groups *groups = groups_of(range.of);
    hash_number(hash, groups->quant.scheme);
    hash_number(hash, (uint64_t)groups->quant.bits);
    hash_number(hash, groups->quant.type);
    hash_number(hash, groups->elements);
}

static const Kind values_kind = {
    .name = "quantize",
    .read = values_read,
    .inputs = values_inputs,
    .describe = result_describe,
    .prefetch = values_prefetch,
};

/* A few scales stand for a whole tensor, which has mostly been measured before they are read. */
static const Kind scales_kind = {
    .name = "scales",
    .read = scales_read,
    .inputs = scales_inputs,
    .describe = result_describe,
    .prefetch = prefetch_nothing,
};

static const Recipe *result_new(Arena *arena, const Kind *kind, Groups *groups, uint64_t size)
{
    Result *result = NEW_NODE(arena, Result, kind, size);
    result->node.traits = IS_COMPUTED;
    result->groups = groups;
    node_adopt(&result->node, groups->input);
    return &result->node;
}

static void free_table(void *groups)
{
    free(((Groups *)groups)->absmax);
}

static Quantized quantize(Arena *arena, const Recipe *input, KernelQuant quant, uint64_t count,
                          const char *label)
{
    Groups *groups = NEW(arena, Groups);
    *groups = (Groups){.input = input, .label = arena_strdup(arena, label), .quant = quant, .count = count};
    if (count == 0 || input->size == 0 || input->size % size_product(count, input_per_byte(groups)))
        refuse("%s cannot be quantized: its %" PRIu64 " elements do not make %" PRIu64 " equal %s", label,
               input->size / element_size(groups), count,
               values_per_byte(groups) == 2 ? "rows of even length" : "groups");
    groups->elements = input->size / element_size(groups) / count;
    arena_defer(arena, free_table, groups);
    return (Quantized){result_new(arena, &values_kind, groups, input->size / input_per_byte(groups)),
                       result_new(arena, &scales_kind, groups, count * scale_size(groups))};
}

Quantized recipe_quantize_groups(Arena *arena, const Recipe *input, const DType *dtype, uint64_t groups,
                                 int bits, const char *label)
{
    if (bits < 2 || bits > 8)
        refuse("%s cannot be quantized to %d bits: only to 2 to 8", label, bits);
    return quantize(arena, input, (KernelQuant){KERNEL_GROUPWISE, bits, kernel_float(dtype)}, groups, label);
}

Quantized recipe_quantize_rows(Arena *arena, const Recipe *input, const DType *dtype, uint64_t rows, int bits,
                               const char *label)
{
    if (bits != 4 && bits != 8)
        refuse("%s cannot be quantized by rows to %d bits: only to 4 or 8", label, bits);
    return quantize(arena, input, (KernelQuant){KERNEL_ROWWISE, bits, kernel_float(dtype)}, rows, label);
}

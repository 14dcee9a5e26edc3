/* Quantized values, and their scales. */
#include <inttypes.h>

#include "reshard/recipe/nodes/input.h"
#include "reshard/recipe/nodes/quant/absmax.h"

/* The values, or the scales. */
typedef struct {
    Recipe node;
    Absmax *absmax;
} Result;

static Absmax *absmax_of(const Recipe *node)
{
    return ((const Result *)node)->absmax;
}

static size_t values_per_byte(KernelQuant quant)
{
    return 8 / kernel_code_bits(kernel_quant_code(quant));
}

static size_t input_per_byte(KernelQuant quant)
{
    return kernel_float_size(quant.type) * values_per_byte(quant);
}

static size_t scale_size(KernelQuant quant)
{
    return kernel_float_size(kernel_quant_scale_type(quant));
}

/* The weights of the bands that a range touches, which has `size` bytes for each. */
static Range bands_of(Range range, uint64_t size)
{
    const Absmax *absmax = absmax_of(range.of);
    Range bands = range_of_items(range, size, absmax->input, absmax_band_bytes(absmax));
    bands.size = MIN(bands.size, absmax->input->size - bands.offset);
    return bands;
}

/* ---- Values ---- */

static bool values_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    Absmax *absmax = absmax_of(node);
    KernelQuant quant = absmax->quant;
    uint64_t element = first * values_per_byte(quant);
    KernelGroups window = {absmax->tiles.columns, element % absmax->tiles.columns};
    const float *of_groups = absmax_of_groups(reading, absmax, element / window.size,
                                              kernel_group_count(window, count * values_per_byte(quant)));
    Range weights = {absmax->input, first * input_per_byte(quant), count * input_per_byte(quant)};
    KernelInput in;
    if (!of_groups || !input_from_range(reading, weights, &in))
        return false;
    return reading_ran_kernel(
        reading, kernel_quantize(reading_device(reading), out, &in, quant, window, of_groups), count);
}

static bool values_read(Reading *reading, Range range, Output *out)
{
    size_t batch = reading_step(reading) / input_per_byte(absmax_of(range.of)->quant);
    return read_items(reading, range, out, 1, batch, values_items);
}

static bool values_inputs(Range range, Visit *visit, void *context)
{
    const Absmax *absmax = absmax_of(range.of);
    return visit(context, bands_of(range, absmax_band_bytes(absmax) / input_per_byte(absmax->quant)), 1);
}

/* Only the range's own weights: asking for a large group again with each of its parts would be quadratic. */
static void values_prefetch(Reading *reading, Range range)
{
    const Absmax *absmax = absmax_of(range.of);
    range_prefetch(reading, range_of_items(range, 1, absmax->input, input_per_byte(absmax->quant)));
}

/* ---- Scales ---- */

static bool scales_items(Reading *reading, const Recipe *node, uint64_t first, size_t count, void *out)
{
    Absmax *absmax = absmax_of(node);
    KernelQuant quant = absmax->quant;
    uint64_t across = absmax->tiles.across;
    const float *of_tiles =
        absmax_of_bands(reading, absmax, first / across, howmany(first % across + count, across));
    if (!of_tiles)
        return false;
    for (size_t i = 0; i < count; i++)
        kernel_float_store(out, i, kernel_quant_scale(quant, of_tiles[first % across + i]),
                           kernel_quant_scale_type(quant));
    return reading_ran_kernel(reading, true, count * scale_size(quant));
}

static bool scales_read(Reading *reading, Range range, Output *out)
{
    const Absmax *absmax = absmax_of(range.of);
    size_t batch = howmany(STEP, absmax_band_bytes(absmax)) * absmax->tiles.across;
    return read_items(reading, range, out, scale_size(absmax->quant), batch, scales_items);
}

static bool scales_inputs(Range range, Visit *visit, void *context)
{
    const Absmax *absmax = absmax_of(range.of);
    return visit(context, bands_of(range, absmax->tiles.across * scale_size(absmax->quant)), 1);
}

/* ---- Both ---- */

static void result_describe(Range range, Hash *hash)
{
    const Absmax *absmax = absmax_of(range.of);
    hash_number(hash, absmax->quant.scheme);
    hash_number(hash, (uint64_t)absmax->quant.bits);
    hash_number(hash, absmax->quant.type);
    hash_number(hash, absmax->tiles.columns);
    if (absmax->tiles.rows > 1) {
        hash_number(hash, absmax->tiles.rows);
        hash_number(hash, absmax->tiles.across);
    }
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

static const Recipe *result_new(Arena *arena, const Kind *kind, Absmax *absmax, uint64_t size)
{
    Result *result = NEW_NODE(arena, Result, kind, size);
    result->node.flags = IS_COMPUTED;
    result->absmax = absmax;
    node_adopt(&result->node, absmax->input);
    return &result->node;
}

Quantized recipe_quantize_tiles(Arena *arena, const Recipe *input, KernelQuant quant, ScaleTiles tiles,
                                const char *label)
{
    uint64_t row = size_product(size_product(tiles.columns, tiles.across), kernel_float_size(quant.type));
    if (!row || !tiles.rows || !input->size || input->size % row || tiles.columns % values_per_byte(quant))
        refuse("%s cannot be quantized: its rows do not make whole groups of %" PRIu64, label, tiles.columns);
    if (tiles.rows == 1) /* then the groups are independent of the rows */
        tiles.across = 1;
    Absmax *absmax = absmax_new(arena, input, quant, tiles, label);
    return (Quantized){
        result_new(arena, &values_kind, absmax, input->size / input_per_byte(quant)),
        result_new(arena, &scales_kind, absmax, absmax_bands(absmax) * tiles.across * scale_size(quant))};
}

static Quantized quantize_runs(Arena *arena, const Recipe *input, KernelQuant quant, uint64_t count,
                               const char *label)
{
    uint64_t elements = input->size / kernel_float_size(quant.type);
    if (count == 0 || input->size == 0 || input->size % size_product(count, input_per_byte(quant)))
        refuse("%s cannot be quantized: its %" PRIu64 " elements do not make %" PRIu64 " equal %s", label,
               elements, count, values_per_byte(quant) == 2 ? "rows of even length" : "groups");
    return recipe_quantize_tiles(arena, input, quant, (ScaleTiles){1, elements / count, 1}, label);
}

Quantized recipe_quantize_groups(Arena *arena, const Recipe *input, const DType *dtype, uint64_t groups,
                                 int bits, const char *label)
{
    if (bits < 2 || bits > 8)
        refuse("%s cannot be quantized to %d bits: only to 2 to 8", label, bits);
    return quantize_runs(arena, input, (KernelQuant){KERNEL_GROUPWISE, bits, kernel_float(dtype)}, groups,
                         label);
}

Quantized recipe_quantize_rows(Arena *arena, const Recipe *input, const DType *dtype, uint64_t rows, int bits,
                               const char *label)
{
    if (bits != 4 && bits != 8)
        refuse("%s cannot be quantized by rows to %d bits: only to 4 or 8", label, bits);
    return quantize_runs(arena, input, (KernelQuant){KERNEL_ROWWISE, bits, kernel_float(dtype)}, rows, label);
}

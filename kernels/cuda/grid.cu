/* The GPU's side of every kernel. A thread reads one strip of elements, merging the parts as it goes,
 * computes it with element.h, and writes it in vectors. The bus is far slower than any of this, so threads
 * share nothing but absmax's atomics. The file is also valid C, which is how the tests run it on a CPU. */
#include "kernels/cuda/grid.h"
#include "kernels/element.h"

enum { BLOCK_THREADS = 128 };

typedef union {
    uint4 vectors[GRID_STRIP * 4 / GRID_VECTOR];
    uint32_t words[GRID_STRIP];
    uint16_t halves[GRID_STRIP * 2];
    uint8_t bytes[GRID_STRIP * 4];
} Strip;

/* The elements of one thread. */
typedef struct {
    uint32_t begin;
    uint32_t count;
} Range;

ELEMENT uint32_t least(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

ELEMENT uint32_t strip_get(const Strip *strip, uint32_t i, unsigned bits)
{
    if (bits == 4)
        return strip->bytes[i / 2] >> (i % 2 ? 0 : 4);
    return bits == 32 ? strip->words[i] : bits == 16 ? strip->halves[i] : strip->bytes[i];
}

/* At 4 bits, set the elements in rising order. */
ELEMENT void strip_set(Strip *strip, uint32_t i, unsigned bits, uint32_t value)
{
    if (bits == 32)
        strip->words[i] = value;
    else if (bits == 16)
        strip->halves[i] = (uint16_t)value;
    else if (bits == 8)
        strip->bytes[i] = (uint8_t)value;
    else
        strip->bytes[i / 2] = (uint8_t)(i % 2 ? strip->bytes[i / 2] | (value & 0xf) : value << 4);
}

ELEMENT float strip_value(const Strip *strip, uint32_t i, const Grid *grid)
{
    return element_value(strip_get(strip, i, grid->formula.in_bits), grid->formula.from);
}

ELEMENT void strip_set_value(Strip *strip, uint32_t i, const Grid *grid, float value)
{
    strip_set(strip, i, grid->formula.out_bits, element_bits(value, grid->formula.to));
}

/* Copies `size` bytes to byte `at` of the strip, in vectors where both sides are aligned. */
ELEMENT void strip_fill(Strip *strip, uint32_t at, const uint8_t *in, uint32_t size)
{
    uint32_t done = 0;
    if (((uintptr_t)in | at) % GRID_VECTOR == 0) {
        for (; size - done >= GRID_VECTOR; done += GRID_VECTOR)
            strip->vectors[(at + done) / GRID_VECTOR] = *(const uint4 *)(in + done);
    }
    for (; done < size; done++)
        strip->bytes[at + done] = in[done];
}

ELEMENT GridPart part_at(const Grid *grid, uint32_t column)
{
    const GridPart *parts = (const GridPart *)(grid->in + grid->parts_offset);
    uint32_t low = 0;
    for (uint32_t high = grid->part_count; high - low > 1;) {
        uint32_t middle = (low + high) / 2;
        if (parts[middle].column <= column)
            low = middle;
        else
            high = middle;
    }
    return parts[low];
}

ELEMENT void strip_gather(Strip *strip, const Grid *grid, Range range, uint32_t replica)
{
    const uint8_t *in = grid->in + replica * grid->replica_stride;
    uint32_t begin = range.begin * grid->formula.in_bits / 8;
    uint32_t size = range.count * grid->formula.in_bits / 8;
    for (uint32_t done = 0; done < size;) {
        uint32_t row = (begin + done) / grid->row_size;
        uint32_t column = (begin + done) % grid->row_size;
        GridPart part = part_at(grid, column);
        uint32_t offset = column - part.column;
        uint32_t run = least(size - done, part.run - offset);
        strip_fill(strip, done, in + part.offset + row * part.run + offset, run);
        done += run;
    }
}

ELEMENT uint32_t group_of(const Grid *grid, uint32_t element)
{
    return (grid->group_first + element) / grid->group_size;
}

/* Where, in the range, the group of its element i ends. */
ELEMENT uint32_t group_end(const Grid *grid, Range range, uint32_t i)
{
    uint32_t place = (grid->group_first + range.begin + i) % grid->group_size;
    return least(range.count, i + grid->group_size - place);
}

ELEMENT void transpose(Strip *out, const Grid *grid, Range range)
{
    for (uint32_t done = 0; done < range.count;) {
        uint32_t item = (range.begin + done) / grid->item_size;
        uint32_t offset = (range.begin + done) % grid->item_size;
        uint32_t row = item % grid->rows;
        uint32_t column = item / grid->rows % grid->columns;
        uint32_t matrix = item / grid->rows / grid->columns;
        uint32_t source = (matrix * grid->rows + row) * grid->columns + column;
        uint32_t run = least(range.count - done, grid->item_size - offset);
        strip_fill(out, done, grid->in + source * grid->item_size + offset, run);
        done += run;
    }
}

ELEMENT void cast(Strip *out, const Grid *grid, Range range)
{
    Strip in;
    strip_gather(&in, grid, range, 0);
    for (uint32_t i = 0; i < range.count; i++)
        strip_set_value(out, i, grid, strip_value(&in, i, grid));
}

ELEMENT void reduce(Strip *out, const Grid *grid, Range range)
{
    float sums[GRID_STRIP];
    for (uint32_t i = 0; i < range.count; i++)
        sums[i] = -0.0F;
    for (uint32_t replica = 0; replica < grid->replica_count; replica++) {
        Strip in;
        strip_gather(&in, grid, range, replica);
        for (uint32_t i = 0; i < range.count; i++)
            sums[i] += strip_value(&in, i, grid);
    }
    for (uint32_t i = 0; i < range.count; i++)
        strip_set_value(out, i, grid, sums[i] / grid->formula.divisor);
}

ELEMENT void absmax(const Grid *grid, Range range)
{
    Strip in;
    strip_gather(&in, grid, range, 0);
    for (uint32_t i = 0; i < range.count;) {
        unsigned *entry = (unsigned *)grid->out + group_of(grid, range.begin + i);
        uint32_t largest = 0;
        for (uint32_t end = group_end(grid, range, i); i < end; i++) {
            uint32_t magnitude = element_magnitude(strip_value(&in, i, grid));
            largest = magnitude > largest ? magnitude : largest;
        }
        atomicMax(entry, largest);
    }
}

ELEMENT void quantize(Strip *out, const Grid *grid, Range range)
{
    const float *maxima = (const float *)(grid->in + grid->scales_offset);
    KernelQuant quant = grid->formula.quant;
    Strip in;
    strip_gather(&in, grid, range, 0);
    for (uint32_t i = 0; i < range.count;) {
        float factor = quant_factor(quant, maxima[group_of(grid, range.begin + i)]);
        for (uint32_t end = group_end(grid, range, i); i < end; i++) {
            int code = quant_code(quant, factor, strip_value(&in, i, grid));
            strip_set(out, i, grid->formula.out_bits, (uint32_t)code);
        }
    }
}

ELEMENT void dequantize(Strip *out, const Grid *grid, Range range)
{
    const uint16_t *scales = (const uint16_t *)(grid->in + grid->scales_offset);
    unsigned bits = grid->formula.in_bits;
    Strip in;
    strip_gather(&in, grid, range, 0);
    for (uint32_t i = 0; i < range.count;) {
        float scale = fp16_value(scales[group_of(grid, range.begin + i)]);
        for (uint32_t end = group_end(grid, range, i); i < end; i++)
            strip_set_value(out, i, grid, (float)code_value(strip_get(&in, i, bits), (int)bits) * scale);
    }
}

static __global__ void run_strip(Grid grid)
{
    uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index * GRID_STRIP >= grid.elements)
        return;
    Range range = {index * GRID_STRIP, least(GRID_STRIP, grid.elements - index * GRID_STRIP)};
    Strip out = {{{0, 0, 0, 0}}};
    switch (grid.formula.operation) {
    case OP_TRANSPOSE:
        transpose(&out, &grid, range);
        break;
    case OP_CAST:
        cast(&out, &grid, range);
        break;
    case OP_REDUCE:
        reduce(&out, &grid, range);
        break;
    case OP_ABSMAX:
        absmax(&grid, range);
        break;
    case OP_QUANTIZE:
        quantize(&out, &grid, range);
        break;
    case OP_DEQUANTIZE:
        dequantize(&out, &grid, range);
        break;
    default:
        strip_gather(&out, &grid, range, 0);
    }
    uint32_t vectors = GRID_STRIP * grid.formula.out_bits / 8 / GRID_VECTOR;
    for (uint32_t i = 0; i < vectors; i++)
        ((uint4 *)grid.out)[index * vectors + i] = out.vectors[i];
}

cudaError_t grid_launch(Grid grid, cudaStream_t stream)
{
    dim3 blocks = {(unsigned)divide_up(grid.elements, GRID_STRIP * BLOCK_THREADS), 1, 1};
    dim3 threads = {BLOCK_THREADS, 1, 1};
    void *arguments[] = {&grid};
    return cudaLaunchKernel((const void *)run_strip, blocks, threads, arguments, 0, stream);
}

cudaError_t grid_load(void)
{
    struct cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, (const void *)run_strip);
}

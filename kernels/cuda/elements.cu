/* The kernels that work element by element. Each loads a tile, computes it in strips, and stores it. */
#include "kernels/cuda/threads.h"
#include "kernels/scaled.h"

enum { THREADS = 256, TILE_STRIPS = GRID_TILE / GRID_STRIP, TILE_VECTORS = GRID_TILE * 4 / GRID_VECTOR };

typedef union {
    uint4 vectors[TILE_VECTORS];
    uint64_t bytes[TILE_STRIPS];   /* a strip of 8-bit codes */
    uint32_t nibbles[TILE_STRIPS]; /* and of 4-bit ones */
} Buffer;

typedef struct {
    float values[GRID_STRIP];
} Strip;

/* The strips of the tile that this thread computes. */
#define FOR_EACH_STRIP(index, grid)                                                                    \
    for (uint32_t index = threadIdx.x; (index) < TILE_STRIPS && strip_start(index) < (grid)->elements; \
         (index) += THREADS)

/* ---- Moving tiles and strips ---- */

DEVICE uint32_t strip_start(uint32_t index)
{
    return blockIdx.x * GRID_TILE + index * GRID_STRIP;
}

DEVICE void load_tile(Buffer *tile, const Grid *grid, uint32_t replica)
{
    uint32_t count = GRID_TILE / 8 / GRID_VECTOR * grid->formula.in_bits;
    const uint4 *in = (const uint4 *)(grid->in + (size_t)replica * grid->replica_stride);
    copy_vectors(tile->vectors, in + (size_t)blockIdx.x * count, count, TILE_VECTORS, THREADS);
}

DEVICE void store_tile(const Buffer *tile, const Grid *grid)
{
    uint32_t count = GRID_TILE / 8 / GRID_VECTOR * grid->formula.out_bits;
    copy_vectors((uint4 *)grid->out + (size_t)blockIdx.x * count, tile->vectors, count, TILE_VECTORS,
                 THREADS);
}

DEVICE Strip strip_load(const uint4 *vectors, size_t index, KernelFloat type)
{
    Strip strip;
    vector_values(strip.values, vectors[type == KERNEL_FP32 ? 2 * index : index], type);
    if (type == KERNEL_FP32)
        vector_values(strip.values + 4, vectors[2 * index + 1], type);
    return strip;
}

DEVICE uint4 vector_of(const float *values, KernelFloat type)
{
    uint32_t words[4];
    UNROLL
    for (size_t i = 0; i < 4; i++)
        words[i] = type == KERNEL_FP32
                       ? element_bits(values[i], type)
                       : element_bits(values[2 * i], type) | element_bits(values[2 * i + 1], type) << 16;
    uint4 vector = {words[0], words[1], words[2], words[3]};
    return vector;
}

DEVICE void strip_store(Buffer *tile, size_t index, Strip strip, KernelFloat type)
{
    tile->vectors[type == KERNEL_FP32 ? 2 * index : index] = vector_of(strip.values, type);
    if (type == KERNEL_FP32)
        tile->vectors[2 * index + 1] = vector_of(strip.values + 4, type);
}

DEVICE uint32_t divide(uint32_t number, Divisor divisor)
{
    return (uint32_t)((uint64_t)number * divisor.multiplier >> divisor.shift);
}

/* The factor of each element's group. */
DEVICE Strip strip_factors(const Grid *grid, uint32_t index)
{
    const float *factors = (const float *)(grid->in + grid->factors_offset);
    uint32_t place = grid->group_first + strip_start(index);
    uint32_t group = divide(place, grid->group);
    Strip strip;
    UNROLL
    for (uint32_t i = 0; i < GRID_STRIP; i++)
        strip.values[i] = factors[group];
    if (place + GRID_STRIP > (group + 1) * grid->group.size) {
        UNROLL
        for (uint32_t i = 1; i < GRID_STRIP; i++)
            strip.values[i] = factors[divide(place + i, grid->group)];
    }
    return strip;
}

/* ---- Computing ---- */

DEVICE void cast(Buffer *out, const Buffer *in, const Grid *grid)
{
    FOR_EACH_STRIP(index, grid) {
        Strip strip = FOR_TYPE(grid->formula.from, strip_load, in->vectors, index);
        FOR_TYPE(grid->formula.to, strip_store, out, index, strip);
    }
}

DEVICE void accumulate(Buffer *sums, const Buffer *in, const Grid *grid, bool is_first)
{
    FOR_EACH_STRIP(index, grid) {
        Strip strip = FOR_TYPE(grid->formula.from, strip_load, in->vectors, index);
        if (!is_first) {
            Strip earlier = strip_load(sums->vectors, index, KERNEL_FP32);
            UNROLL
            for (uint32_t i = 0; i < GRID_STRIP; i++)
                strip.values[i] += earlier.values[i];
        }
        strip_store(sums, index, strip, KERNEL_FP32);
    }
}

DEVICE void divide_sums(Buffer *out, const Buffer *sums, const Grid *grid)
{
    FOR_EACH_STRIP(index, grid) {
        Strip strip = strip_load(sums->vectors, index, KERNEL_FP32);
        UNROLL
        for (uint32_t i = 0; i < GRID_STRIP; i++)
            strip.values[i] /= grid->formula.divisor;
        FOR_TYPE(grid->formula.to, strip_store, out, index, strip);
    }
}

DEVICE void quantize(Buffer *out, const Buffer *in, const Grid *grid, KernelScheme scheme, KernelFloat from)
{
    KernelQuant quant = {scheme, grid->formula.quant.bits, from};
    KernelCode code = quant_code(quant);
    FOR_EACH_STRIP(index, grid) {
        Strip weights = strip_load(in->vectors, index, from);
        Strip factors = strip_factors(grid, index);
        uint64_t codes = 0;
        UNROLL
        for (uint32_t i = 0; i < GRID_STRIP; i++)
            codes |= (uint64_t)quant_field(quant, factors.values[i], weights.values[i])
                     << code_position(code, i);
        if (code_bits(code) == 8)
            out->bytes[index] = codes;
        else
            out->nibbles[index] = (uint32_t)codes;
    }
}

DEVICE void dequantize(Buffer *out, const Buffer *in, const Grid *grid, KernelCode code)
{
    FOR_EACH_STRIP(index, grid) {
        uint64_t codes = code_bits(code) == 8 ? in->bytes[index] : in->nibbles[index];
        Strip strip = strip_factors(grid, index);
        UNROLL
        for (uint32_t i = 0; i < GRID_STRIP; i++)
            strip.values[i] *= code_value((uint32_t)(codes >> code_position(code, i)), code);
        FOR_TYPE(grid->formula.to, strip_store, out, index, strip);
    }
}

/* The factors are small, and come from the GPU's caches. */
DEVICE void add_product(Buffer *out, const Buffer *in, const Grid *grid)
{
    uint32_t row_strips = grid->group.size / GRID_STRIP;
    const uint4 *right = (const uint4 *)(grid->in + grid->right_offset);
    FOR_EACH_STRIP(index, grid) {
        uint32_t row = divide(strip_start(index), grid->group);
        uint32_t column = strip_start(index) / GRID_STRIP - row * row_strips;
        const float *left = (const float *)(grid->in + grid->left_offset) + (size_t)row * grid->rank;
        Strip sums = {{0}};
        for (uint32_t k = 0; k < grid->rank; k++) {
            Strip factors = strip_load(right, k * row_strips + column, KERNEL_FP32);
            UNROLL
            for (uint32_t i = 0; i < GRID_STRIP; i++)
                sums.values[i] = fmaf(left[k], factors.values[i], sums.values[i]);
        }
        Strip strip = FOR_TYPE(grid->formula.from, strip_load, in->vectors, index);
        UNROLL
        for (uint32_t i = 0; i < GRID_STRIP; i++)
            strip.values[i] += sums.values[i] * grid->scale;
        FOR_TYPE(grid->formula.to, strip_store, out, index, strip);
    }
}

/* ---- The kernels ---- */

#define KERNEL(name, compute)                                         \
    static __global__ __launch_bounds__(THREADS) void name(Grid grid) \
    {                                                                 \
        __shared__ Buffer in, out;                                    \
        STEP(load_tile(&in, &grid, 0));                               \
        STEP(compute);                                                \
        STEP(store_tile(&out, &grid));                                \
    }

KERNEL(cast_tile, cast(&out, &in, &grid))
KERNEL(quantize_tile, FOR_SCHEME(grid.formula.quant, quantize, &out, &in, &grid))
KERNEL(dequantize_tile, FOR_CODE(grid.formula.code, dequantize, &out, &in, &grid))
KERNEL(add_product_tile, add_product(&out, &in, &grid))

static __global__ __launch_bounds__(THREADS) void reduce_tile(Grid grid)
{
    __shared__ Buffer tile, sums;
    for (uint32_t replica = 0; replica < grid.replica_count; replica++) {
        STEP(load_tile(&tile, &grid, replica));
        STEP(accumulate(&sums, &tile, &grid, replica == 0));
    }
    STEP(divide_sums(&tile, &sums, &grid));
    STEP(store_tile(&tile, &grid));
}

GridKernel grid_element_kernel(Operation operation)
{
    void (*function)(Grid) = operation == OP_CAST         ? cast_tile
                             : operation == OP_REDUCE     ? reduce_tile
                             : operation == OP_QUANTIZE   ? quantize_tile
                             : operation == OP_DEQUANTIZE ? dequantize_tile
                                                          : add_product_tile;
    GridKernel kernel = {(const void *)function, THREADS};
    return kernel;
}

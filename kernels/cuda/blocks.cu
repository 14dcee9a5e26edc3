/* The kernels that encode GGUF's blocks. A thread takes one group at a time through the steps of block.h,
 * with its weights in registers. */
#include "kernels/cuda/threads.h"
#include "kernels/one_lane.h"

#include "kernels/block_fit.h"

enum {
    THREADS = 128,
    TILE_SPANS = GRID_TILE / SPAN,
    OUT_VECTORS = TILE_SPANS * MOST_SPAN_BYTES / GRID_VECTOR
};

/* The gaps put the words that a warp reads together in different banks. */
typedef struct {
    float weights[GRID_TILE + GRID_TILE / 32];
    struct {
        Span span;
        uint32_t gap[8];
    } spans[TILE_SPANS];
    uint4 out[OUT_VECTORS];
} Work;

/* The groups of the tile that this thread takes. */
#define FOR_EACH_GROUP(index, format) \
    for (uint32_t index = threadIdx.x; (index) < TILE_SPANS * span_groups(format); (index) += THREADS)

DEVICE uint32_t place_of(uint32_t element)
{
    return element + element / 32;
}

DEVICE void load_weights(Work *work, const Grid *grid, KernelFloat from)
{
    uint32_t vectors = GRID_TILE / (from == KERNEL_FP32 ? 4 : 8);
    const uint4 *in = (const uint4 *)grid->in + (size_t)blockIdx.x * vectors;
    UNROLL
    for (uint32_t first = 0; first < vectors; first += THREADS) {
        float values[8];
        uint32_t count = vector_values(values, in[first + threadIdx.x], from);
        float *place = &work->weights[place_of((first + threadIdx.x) * count)];
        UNROLL
        for (uint32_t i = 0; i < count; i++)
            place[i] = values[i];
    }
}

DEVICE void load_group(float *x, const Work *work, uint32_t index, KernelBlock format)
{
    const float *place = &work->weights[place_of(index * (uint32_t)group_size(format))];
    UNROLL
    for (uint32_t i = 0; i < group_size(format); i++)
        x[i] = place[i];
}

DEVICE Span *span_of(Work *work, uint32_t index, KernelBlock format)
{
    return &work->spans[index / span_groups(format)].span;
}

DEVICE void fit_groups(Work *work, KernelBlock format)
{
    FOR_EACH_GROUP(index, format) {
        float x[LARGEST_GROUP];
        load_group(x, work, index, format);
        Fit fit = group_fit(x, format);
        span_of(work, index, format)->scales[index % span_groups(format)] = fit.scale;
        span_of(work, index, format)->offsets[index % span_groups(format)] = fit.offset;
    }
}

DEVICE void code_groups(Work *work, KernelBlock format)
{
    FOR_EACH_GROUP(index, format) {
        float x[LARGEST_GROUP];
        load_group(x, work, index, format);
        Fit fit;
        group_round(span_of(work, index, format), index % span_groups(format), &fit.scale, &fit.offset,
                    format);
        group_codes(span_of(work, index, format), index % span_groups(format), x, fit, format);
    }
}

DEVICE void pack_groups(Work *work, KernelBlock format)
{
    FOR_EACH_GROUP(index, format)
        group_pack((uint8_t *)work->out + index / span_groups(format) * span_bytes(format),
                   span_of(work, index, format), index % span_groups(format), format);
}

DEVICE void encode_tile(Work *work, const Grid *grid, KernelBlock format)
{
    uint32_t count = TILE_SPANS * (uint32_t)span_bytes(format) / GRID_VECTOR;
    STEP(FOR_TYPE(grid->formula.from, load_weights, work, grid));
    STEP(fit_groups(work, format));
    STEP(code_groups(work, format));
    STEP(pack_groups(work, format));
    STEP(copy_vectors((uint4 *)grid->out + (size_t)blockIdx.x * count, work->out, count, count, THREADS));
}

/* One for each format, so that only a search pays for a search's registers. */
#define KERNEL(name, format)                                          \
    static __global__ __launch_bounds__(THREADS) void name(Grid grid) \
    {                                                                 \
        __shared__ Work work;                                         \
        encode_tile(&work, &grid, format);                            \
    }

KERNEL(encode_q8_0, KERNEL_Q8_0)
KERNEL(encode_q4_0, KERNEL_Q4_0)
KERNEL(encode_q5_0, KERNEL_Q5_0)
KERNEL(encode_q5_1, KERNEL_Q5_1)
KERNEL(encode_q4_k, KERNEL_Q4_K)
KERNEL(encode_q5_k, KERNEL_Q5_K)
KERNEL(encode_q6_k, KERNEL_Q6_K)

GridKernel grid_block_kernel(KernelBlock format)
{
    void (*const functions[])(Grid) = {encode_q8_0, encode_q4_0, encode_q5_0, encode_q5_1,
                                       encode_q4_k, encode_q5_k, encode_q6_k};
    GridKernel kernel = {(const void *)functions[format], THREADS};
    return kernel;
}

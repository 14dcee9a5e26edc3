/* A CPU back end: the inner loops, each over `count` contiguous elements of one group, at any alignment. */
#pragma once

#include "kernels/kernels.h"

enum { PRODUCT_ROWS = 4, PRODUCT_COLUMNS = 1024 };

typedef struct {
    const char *name;
    void (*cast)(uint8_t *out, KernelFloat to, const uint8_t *in, KernelFloat from, size_t count);
    /* sums[i] += in[i], and then out[i] = sums[i] / divisor. */
    void (*add)(float *sums, const uint8_t *in, KernelFloat from, size_t count);
    void (*divide)(uint8_t *out, KernelFloat to, const float *sums, float divisor, size_t count);
    /* The largest element_magnitude(). */
    uint32_t (*absmax)(const uint8_t *in, KernelFloat from, size_t count);
    /* `factor` is the group's quant_factor(). */
    void (*quantize)(uint8_t *out, const uint8_t *in, KernelQuant quant, float factor, size_t count);
    void (*dequantize)(uint8_t *out, KernelFloat to, const uint8_t *in, KernelCode code, float scale,
                       size_t count);
    /* Of whole spans; see block.h. */
    void (*encode)(uint8_t *out, KernelBlock format, const uint8_t *in, KernelFloat from, size_t spans);
    /* Transposes one matrix. The strides are the bytes from one row to the next. */
    void (*transpose)(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                      KernelMatrix matrix);
    /* Writes a product of at most PRODUCT_ROWS rows, which lie PRODUCT_COLUMNS floats apart in `out`. */
    void (*multiply)(float *out, const KernelProduct *product);
} Loops;

extern const Loops scalar_loops;
extern const Loops avx2_loops; /* on x86-64 */
extern const Loops neon_loops; /* on AArch64 */

/* The fastest that this processor can run. */
const Loops *loops_best(void);

/* Hardware prefetchers stop at the end of each page. A prefetch never faults, wherever it points. */
static inline __attribute__((always_inline)) void prefetch(const uint8_t *data, size_t size)
{
    enum { CACHE_LINE = 64, DISTANCE = 2048 };
    for (size_t i = 0; i < size; i += CACHE_LINE)
        __builtin_prefetch(data + DISTANCE + i);
}

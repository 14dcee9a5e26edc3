/* A CPU back end: the inner loops, each over `count` contiguous elements of one group, at any alignment. */
#pragma once

#include "kernels/kernels.h"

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
    void (*dequantize)(uint8_t *out, KernelFloat to, const uint8_t *in, int bits, float scale, size_t count);
    /* Transposes one matrix. The strides are the bytes from one row to the next. */
    void (*transpose)(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                      KernelMatrix matrix);
} Loops;

extern const Loops scalar_loops;
extern const Loops avx2_loops; /* on x86-64 */
extern const Loops neon_loops; /* on AArch64 */

/* The fastest that this processor can run. */
const Loops *loops_best(void);

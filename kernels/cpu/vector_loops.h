/* The vector loops, written once. avx2.c and neon.c include this after defining:
 *
 *   LANES, Floats   a register of floats, which takes + * /
 *   Bytes           a register of integers; as "codes" it holds the 4 * LANES int8 of four Floats
 *   Line            16 bytes of a matrix's row
 *
 * and the floats_, bytes_, codes_ and line_ operations used below. Each loop leaves its ragged end to the
 * scalar back end. */
#pragma once

#include "kernels/cpu/loops.h"
#include "kernels/element.h"

enum { BLOCK = 4 * LANES, CACHE_LINE = 64, PREFETCH_DISTANCE = 2048 };

/* Calls an inlined function with the type as a constant last argument, so that its loop has no branches. */
#define FOR_TYPE(type, function, ...)                             \
    ((type) == KERNEL_FP32   ? function(__VA_ARGS__, KERNEL_FP32) \
     : (type) == KERNEL_FP16 ? function(__VA_ARGS__, KERNEL_FP16) \
                             : function(__VA_ARGS__, KERNEL_BF16))

/* Hardware prefetchers stop at the end of each page. A prefetch never faults, wherever it points. */
INLINE void prefetch(const uint8_t *data, size_t size)
{
    for (size_t i = 0; i < size; i += CACHE_LINE)
        __builtin_prefetch(data + PREFETCH_DISTANCE + i);
}

INLINE void cast_between(uint8_t *out, const uint8_t *in, size_t count, KernelFloat from, KernelFloat to)
{
    size_t in_size = kernel_float_size(from);
    size_t out_size = kernel_float_size(to);
    for (; count >= BLOCK; count -= BLOCK) {
        prefetch(in, BLOCK * in_size);
        prefetch(out, BLOCK * out_size);
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++, in += LANES * in_size, out += LANES * out_size)
            floats_store(out, floats_load(in, from), to);
    }
    if (count)
        scalar_loops.cast(out, to, in, from, count);
}

INLINE void cast_from(uint8_t *out, KernelFloat to, const uint8_t *in, size_t count, KernelFloat from)
{
    FOR_TYPE(to, cast_between, out, in, count, from);
}

static void cast(uint8_t *out, KernelFloat to, const uint8_t *in, KernelFloat from, size_t count)
{
    FOR_TYPE(from, cast_from, out, to, in, count);
}

INLINE void add_from(float *sums, const uint8_t *in, size_t count, KernelFloat from)
{
    for (; count >= LANES; count -= LANES, sums += LANES, in += LANES * kernel_float_size(from)) {
        prefetch(in, 1);
        Floats sum = floats_load((const uint8_t *)sums, KERNEL_FP32) + floats_load(in, from);
        memcpy(sums, &sum, sizeof sum);
    }
    if (count)
        scalar_loops.add(sums, in, from, count);
}

static void add(float *sums, const uint8_t *in, KernelFloat from, size_t count)
{
    FOR_TYPE(from, add_from, sums, in, count);
}

INLINE void divide_to(uint8_t *out, const float *sums, float divisor, size_t count, KernelFloat to)
{
    for (; count >= LANES; count -= LANES, sums += LANES, out += LANES * kernel_float_size(to))
        floats_store(out, floats_load((const uint8_t *)sums, KERNEL_FP32) / divisor, to);
    if (count)
        scalar_loops.divide(out, to, sums, divisor, count);
}

static void divide(uint8_t *out, KernelFloat to, const float *sums, float divisor, size_t count)
{
    FOR_TYPE(to, divide_to, out, sums, divisor, count);
}

/* Without their signs, floats of one type order as integers, so nothing is converted until the end. */
INLINE uint32_t absmax_of(const uint8_t *in, size_t count, KernelFloat from)
{
    size_t size = kernel_float_size(from);
    Bytes largest = bytes_zero();
    for (; count >= BLOCK; count -= BLOCK) {
        prefetch(in, BLOCK * size);
#pragma GCC unroll 4
        for (size_t i = 0; i < size; i++, in += sizeof(Bytes))
            largest = bytes_max_magnitude(largest, bytes_load(in), size);
    }
    uint32_t body = element_magnitude(element_value(bytes_largest(largest, size), from));
    uint32_t end = count ? scalar_loops.absmax(in, from, count) : 0;
    return body > end ? body : end;
}

static uint32_t absmax(const uint8_t *in, KernelFloat from, size_t count)
{
    return FOR_TYPE(from, absmax_of, in, count);
}

INLINE Floats scale_weights(const uint8_t *in, float factor, KernelScheme scheme, KernelFloat from)
{
    Floats weights = floats_load(in, from);
    if (scheme == KERNEL_GROUPWISE)
        return weights * factor;
    weights /= factor;
    return from == KERNEL_FP16 ? floats_through_fp16(weights) : weights;
}

INLINE void quantize_from(uint8_t *out, const uint8_t *in, int bits, float factor, size_t count,
                          KernelScheme scheme, KernelFloat from)
{
    KernelQuant quant = {scheme, bits, from};
    for (; count >= BLOCK; count -= BLOCK) {
        prefetch(in, BLOCK * kernel_float_size(from));
        prefetch(out, 1);
        Floats scaled[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++, in += LANES * kernel_float_size(from))
            scaled[i] = scale_weights(in, factor, scheme, from);
        Bytes codes = codes_clamp(codes_round(scaled), 1 << (bits - 1));
        if (quant_is_packed(quant))
            codes_store_nibbles(out, codes);
        else
            memcpy(out, &codes, sizeof codes);
        out += quant_is_packed(quant) ? BLOCK / 2 : BLOCK;
    }
    if (count)
        scalar_loops.quantize(out, in, quant, factor, count);
}

static void quantize(uint8_t *out, const uint8_t *in, KernelQuant quant, float factor, size_t count)
{
    if (quant.scheme == KERNEL_GROUPWISE)
        FOR_TYPE(quant.type, quantize_from, out, in, quant.bits, factor, count, KERNEL_GROUPWISE);
    else
        FOR_TYPE(quant.type, quantize_from, out, in, quant.bits, factor, count, KERNEL_ROWWISE);
}

INLINE void dequantize_to(uint8_t *out, const uint8_t *in, int bits, float scale, size_t count,
                          KernelFloat to)
{
    for (; count >= BLOCK; count -= BLOCK, in += BLOCK * bits / 8) {
        prefetch(in, 1);
        prefetch(out, BLOCK * kernel_float_size(to));
        Bytes codes = bits == 8 ? bytes_load(in) : codes_load_nibbles(in);
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; i++, out += LANES * kernel_float_size(to))
            floats_store(out, floats_load_codes((const uint8_t *)&codes + i * LANES) * scale, to);
    }
    if (count)
        scalar_loops.dequantize(out, to, in, bits, scale, count);
}

static void dequantize(uint8_t *out, KernelFloat to, const uint8_t *in, int bits, float scale, size_t count)
{
    FOR_TYPE(to, dequantize_to, out, in, bits, scale, count);
}

/* A square of n lines is transposed by log2(n) rounds of interleaving its upper half with its lower half. */
INLINE void transpose_square(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                             size_t size)
{
    size_t side = sizeof(Line) / size;
    Line lines[2][sizeof(Line)];
    int now = 0;
#pragma GCC unroll 16
    for (size_t i = 0; i < side; i++)
        memcpy(&lines[now][i], in + i * in_stride, sizeof(Line));
#pragma GCC unroll 4
    for (int round = __builtin_ctzl(side); round > 0; round--, now = !now) {
#pragma GCC unroll 8
        for (size_t i = 0; i < side / 2; i++)
            line_zip(&lines[!now][2 * i], lines[now][i], lines[now][i + side / 2], size);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < side; i++)
        memcpy(out + i * out_stride, &lines[now][i], sizeof(Line));
}

INLINE void transpose_squares(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                              KernelMatrix matrix, size_t size)
{
    size_t side = sizeof(Line) / size;
    size_t rows = matrix.rows / side * side;
    size_t columns = matrix.columns / side * side;
    for (size_t column = 0; column < columns; column += side) {
        for (size_t row = 0; row < rows; row += side)
            transpose_square(out + column * out_stride + row * size, out_stride,
                             in + row * in_stride + column * size, in_stride, size);
    }
    if (rows < matrix.rows)
        scalar_loops.transpose(out + rows * size, out_stride, in + rows * in_stride, in_stride,
                               (KernelMatrix){matrix.rows - rows, matrix.columns, size});
    if (columns < matrix.columns)
        scalar_loops.transpose(out + columns * out_stride, out_stride, in + columns * size, in_stride,
                               (KernelMatrix){rows, matrix.columns - columns, size});
}

static void transpose(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                      KernelMatrix matrix)
{
    if (matrix.item_size == 1)
        transpose_squares(out, out_stride, in, in_stride, matrix, 1);
    else if (matrix.item_size == 2)
        transpose_squares(out, out_stride, in, in_stride, matrix, 2);
    else if (matrix.item_size == 4)
        transpose_squares(out, out_stride, in, in_stride, matrix, 4);
    else
        scalar_loops.transpose(out, out_stride, in, in_stride, matrix);
}

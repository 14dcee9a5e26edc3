/* The vector loops, written once. avx2.c and neon.c include this after defining:
 *
 *   LANES, Floats   a register of floats, which takes + * /
 *   Words, Mask     as many uint32_t, which take C's operators; and what comparing either gives
 *   Bytes           a register of integers; as "codes" it holds the 4 * LANES int8 of four Floats
 *   Line            16 bytes of a matrix's row
 *
 * and the floats_, bytes_, codes_ and line_ operations used below. Each loop leaves its ragged end to the
 * scalar back end. */
#pragma once

#include "kernels/cpu/loops.h"
#include "kernels/element.h"
#include "kernels/job.h"

/* The operations of one_lane.h that need no instruction by name. */
ELEMENT Words floats_bits(Floats values)
{
    return (Words)values;
}

ELEMENT Floats floats_of_bits(Words bits)
{
    return (Floats)bits;
}

ELEMENT Words floats_truncate(Floats values)
{
    return (Words) __builtin_convertvector(values, Mask);
}

ELEMENT void words_store(uint32_t *out, Words words)
{
    memcpy(out, &words, sizeof words);
}

#include "kernels/cpu/block_loop.h"
#include "kernels/cpu/vector_scaled.h"

ELEMENT void cast_between(uint8_t *out, const uint8_t *in, size_t count, KernelFloat from, KernelFloat to)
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

ELEMENT void cast_from(uint8_t *out, KernelFloat to, const uint8_t *in, size_t count, KernelFloat from)
{
    FOR_TYPE(to, cast_between, out, in, count, from);
}

static void cast(uint8_t *out, KernelFloat to, const uint8_t *in, KernelFloat from, size_t count)
{
    FOR_TYPE(from, cast_from, out, to, in, count);
}

ELEMENT void add_from(float *sums, const uint8_t *in, size_t count, KernelFloat from)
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

ELEMENT void divide_to(uint8_t *out, const float *sums, float divisor, size_t count, KernelFloat to)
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
ELEMENT uint32_t absmax_of(const uint8_t *in, size_t count, KernelFloat from)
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

/* A square of n lines is transposed by log2(n) rounds of interleaving its upper half with its lower half. */
ELEMENT void transpose_square(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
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

ELEMENT void transpose_squares(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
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

/* Two registers of columns in each of `rows` rows. With four rows, eight sums are under way at once, which
 * hides the latency of a multiply-add. */
ELEMENT void multiply_strip(float *out, KernelProduct strip, size_t rows)
{
    Floats sums[PRODUCT_ROWS][2] = {0};
    const uint8_t *right = strip.right;
    for (size_t k = 0; k < strip.rank; k++, right += strip.right_stride) {
        Floats front = floats_load(right, KERNEL_FP32);
        Floats back = floats_load(right + sizeof(Floats), KERNEL_FP32);
#pragma GCC unroll 4
        for (size_t row = 0; row < rows; row++) {
            float factor = strip.left[row * strip.rank + k];
            sums[row][0] = floats_multiply_add(front, factor, sums[row][0]);
            sums[row][1] = floats_multiply_add(back, factor, sums[row][1]);
        }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < 2 * rows; i++) {
        Floats scaled = sums[i / 2][i % 2] * strip.scale;
        memcpy(out + i / 2 * PRODUCT_COLUMNS + i % 2 * LANES, &scaled, sizeof scaled);
    }
}

ELEMENT void multiply_rows(float *out, KernelProduct product, size_t rows)
{
    size_t width = (size_t)2 * LANES;
    size_t column = 0;
    for (; column + width <= product.columns; column += width)
        multiply_strip(out + column, product_block(product, 0, column, rows, width), rows);
    KernelProduct end = product_block(product, 0, column, rows, width);
    if (end.columns)
        scalar_loops.multiply(out + column, &end);
}

static void multiply(float *out, const KernelProduct *product)
{
    if (product->rows == PRODUCT_ROWS) {
        multiply_rows(out, *product, PRODUCT_ROWS);
        return;
    }
    for (size_t row = 0; row < product->rows; row++)
        multiply_rows(out + row * PRODUCT_COLUMNS, product_block(*product, row, 0, 1, PRODUCT_COLUMNS), 1);
}

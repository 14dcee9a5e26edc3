/* The reference back end, which also takes the ragged ends of the vector loops. */
#include "kernels/cpu/loops.h"
#include "kernels/one_lane.h"
#include "kernels/scaled.h"

static void cast(uint8_t *out, KernelFloat to, const uint8_t *in, KernelFloat from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        element_store(out, i, element_load(in, i, from), to);
}

static void add(float *sums, const uint8_t *in, KernelFloat from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += element_load(in, i, from);
}

static void divide(uint8_t *out, KernelFloat to, const float *sums, float divisor, size_t count)
{
    for (size_t i = 0; i < count; i++)
        element_store(out, i, sums[i] / divisor, to);
}

static uint32_t absmax(const uint8_t *in, KernelFloat from, size_t count)
{
    uint32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = element_magnitude(element_load(in, i, from));
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

static void quantize(uint8_t *out, const uint8_t *in, KernelQuant quant, float factor, size_t count)
{
    KernelCode code = quant_code(quant);
    memset(out, 0, count * code_bits(code) / 8);
    for (size_t i = 0; i < count; i++) {
        size_t position = code_position(code, i);
        out[position / 8] |=
            (uint8_t)(quant_field(quant, factor, element_load(in, i, quant.type)) << position % 8);
    }
}

static void dequantize(uint8_t *out, KernelFloat to, const uint8_t *in, KernelCode code, float scale,
                       size_t count)
{
    for (size_t i = 0; i < count; i++) {
        size_t position = code_position(code, i);
        element_store(out, i, code_value(in[position / 8] >> position % 8, code) * scale, to);
    }
}

ELEMENT Floats floats_load(const uint8_t *in, KernelFloat type)
{
    return element_load(in, 0, type);
}

ELEMENT void floats_transpose(Floats *out, const Floats *square)
{
    *out = *square;
}

#include "kernels/cpu/block_loop.h"

static inline void transpose_items(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                                   KernelMatrix matrix, size_t size)
{
    for (size_t column = 0; column < matrix.columns; column++) {
        for (size_t row = 0; row < matrix.rows; row++)
            memcpy(out + column * out_stride + row * size, in + row * in_stride + column * size, size);
    }
}

static void transpose(uint8_t *out, size_t out_stride, const uint8_t *in, size_t in_stride,
                      KernelMatrix matrix)
{
    /* With a constant size, memcpy is a move instead of a call. */
    if (matrix.item_size == 2)
        transpose_items(out, out_stride, in, in_stride, matrix, 2);
    else if (matrix.item_size == 4)
        transpose_items(out, out_stride, in, in_stride, matrix, 4);
    else
        transpose_items(out, out_stride, in, in_stride, matrix, matrix.item_size);
}

static void multiply(float *out, const KernelProduct *product)
{
    for (size_t row = 0; row < product->rows; row++) {
        for (size_t column = 0; column < product->columns; column++)
            out[row * PRODUCT_COLUMNS + column] = product_element(product, row, column);
    }
}

const Loops scalar_loops = {"scalar", cast,       add,    divide,    absmax,
                            quantize, dequantize, encode, transpose, multiply};

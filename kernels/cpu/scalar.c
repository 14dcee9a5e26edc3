/* The reference back end, which also takes the ragged ends of the vector loops. */
#include "kernels/cpu/loops.h"
#include "kernels/element.h"

static inline float load(const uint8_t *in, size_t index, KernelFloat type)
{
    if (type == KERNEL_FP32) {
        float value;
        memcpy(&value, in + index * sizeof value, sizeof value);
        return value;
    }
    uint16_t bits;
    memcpy(&bits, in + index * sizeof bits, sizeof bits);
    return element_value(bits, type);
}

static inline void store(uint8_t *out, size_t index, float value, KernelFloat type)
{
    uint32_t wide = element_bits(value, type);
    uint16_t narrow = (uint16_t)wide;
    if (type == KERNEL_FP32)
        memcpy(out + index * sizeof wide, &wide, sizeof wide);
    else
        memcpy(out + index * sizeof narrow, &narrow, sizeof narrow);
}

static void cast(uint8_t *out, KernelFloat to, const uint8_t *in, KernelFloat from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        store(out, i, load(in, i, from), to);
}

static void add(float *sums, const uint8_t *in, KernelFloat from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sums[i] += load(in, i, from);
}

static void divide(uint8_t *out, KernelFloat to, const float *sums, float divisor, size_t count)
{
    for (size_t i = 0; i < count; i++)
        store(out, i, sums[i] / divisor, to);
}

static uint32_t absmax(const uint8_t *in, KernelFloat from, size_t count)
{
    uint32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = element_magnitude(load(in, i, from));
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

static void quantize(uint8_t *out, const uint8_t *in, KernelQuant quant, float factor, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint8_t code = (uint8_t)quant_code(quant, factor, load(in, i, quant.type));
        if (!quant_is_packed(quant))
            out[i] = code;
        else if (i % 2 == 0)
            out[i / 2] = (uint8_t)(code << 4);
        else
            out[i / 2] |= code & 0xf;
    }
}

static void dequantize(uint8_t *out, KernelFloat to, const uint8_t *in, int bits, float scale, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t field = bits == 8 ? in[i] : in[i / 2] >> (i % 2 ? 0 : 4);
        store(out, i, (float)code_value(field, bits) * scale, to);
    }
}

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

const Loops scalar_loops = {"scalar", cast, add, divide, absmax, quantize, dequantize, transpose};

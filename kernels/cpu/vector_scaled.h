/* The vector form of scaled.h, for vector_loops.h. */
#pragma once

#include "kernels/block_fit.h"
#include "kernels/cpu/loops.h"
#include "kernels/scaled.h"

enum { BLOCK = 4 * LANES };

typedef uint16_t Pairs __attribute__((vector_size(sizeof(Bytes))));

ELEMENT Bytes codes_swap_pairs(Bytes codes)
{
    return (Bytes)((Pairs)codes << 8 | (Pairs)codes >> 8);
}

ELEMENT Floats floats_of_integers(Words integers)
{
    return __builtin_convertvector((Mask)integers, Floats);
}

ELEMENT Words words_shift_rounded(Words bits, uint32_t count)
{
    return (bits + ((1U << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

/* ---- Quantizing ---- */

/* Each code as the int8 that has its bits. */
ELEMENT Floats floats_to_e4m3(Floats values)
{
    Floats magnitude = floats_clamp(floats_abs(values), 0, E4M3_LARGEST);
    Words normal = words_shift_rounded(floats_bits(magnitude) - ((127 - 7) << 23), 20);
    Words subnormal = floats_bits(magnitude + 0x1p14F) - fp32_bits(0x1p14F);
    Words code =
        floats_bits(floats_select(magnitude < 0x1p-6F, floats_of_bits(subnormal), floats_of_bits(normal)));
    return floats_of_integers(code - (floats_bits(values) >> 24 & 0x80));
}

/* The codes before they are rounded to integers and clamped. */
ELEMENT Floats scale_weights(const uint8_t *in, float factor, KernelQuant quant)
{
    Floats weights = floats_load(in, quant.type);
    weights = quant.scheme == KERNEL_GROUPWISE ? weights * factor : weights / factor;
    if (quotient_type(quant) == KERNEL_FP16)
        weights = floats_through_fp16(weights);
    if (quotient_type(quant) == KERNEL_BF16)
        weights = floats_of_bits(words_shift_rounded(floats_bits(weights), 16) << 16);
    return quant_code(quant) == KERNEL_E4M3 ? floats_to_e4m3(weights) : weights;
}

ELEMENT void quantize_from(uint8_t *out, const uint8_t *in, int bits, float factor, size_t count,
                           KernelScheme scheme, KernelFloat from)
{
    KernelQuant quant = {scheme, bits, from};
    KernelCode code = quant_code(quant);
    for (; count >= BLOCK; count -= BLOCK, out += BLOCK * code_bits(code) / 8) {
        prefetch(in, BLOCK * kernel_float_size(from));
        prefetch(out, 1);
        Floats scaled[4];
        UNROLL
        for (int i = 0; i < 4; i++, in += LANES * kernel_float_size(from))
            scaled[i] = scale_weights(in, factor, quant);
        Bytes codes = codes_clamp(codes_round(scaled), 1 << (bits - 1));
        if (scheme == KERNEL_PACKED)
            codes = (Bytes)((Pairs)codes ^ (uint16_t)(0x0101 << (bits - 1)));
        if (code_bits(code) == 4)
            codes_store_nibbles(out, code == KERNEL_INT4 ? codes : codes_swap_pairs(codes));
        else
            memcpy(out, &codes, sizeof codes);
    }
    if (count)
        scalar_loops.quantize(out, in, quant, factor, count);
}

static void quantize(uint8_t *out, const uint8_t *in, KernelQuant quant, float factor, size_t count)
{
    FOR_SCHEME(quant, quantize_from, out, in, quant.bits, factor, count);
}

/* ---- Dequantizing ---- */

ELEMENT Floats small_floats_value(Words bits, uint32_t exponent, uint32_t mantissa)
{
    uint32_t bias = (1U << (exponent - 1)) - 1;
    Words magnitude = bits & ((1U << (exponent + mantissa)) - 1);
    Floats normal = floats_of_bits((magnitude << (23 - mantissa)) + ((127 - bias) << 23));
    Floats subnormal = floats_of_integers(magnitude) / (float)(1U << (bias + mantissa - 1));
    Floats value = floats_select(magnitude >> mantissa == 0, subnormal, normal);
    return floats_of_bits(floats_bits(value) | bits >> (exponent + mantissa) << 31);
}

/* Each field comes extended by its top bit. */
ELEMENT Floats codes_value(Words fields, KernelCode code)
{
    uint32_t half = 1U << (code_bits(code) - 1);
    if (code == KERNEL_E4M3)
        return floats_select((fields & E4M3_NAN) == E4M3_NAN, floats_all(NAN),
                             small_floats_value(fields, 4, 3));
    if (code == KERNEL_E2M1)
        return small_floats_value(fields, 2, 1);
    return floats_of_integers(code == KERNEL_INT8 || code == KERNEL_INT4 ? fields
                                                                         : (fields & (2 * half - 1)) - half);
}

ELEMENT void dequantize_as(uint8_t *out, const uint8_t *in, float scale, size_t count, KernelFloat to,
                           KernelCode code)
{
    for (; count >= BLOCK; count -= BLOCK, in += BLOCK * code_bits(code) / 8) {
        prefetch(in, 1);
        prefetch(out, BLOCK * kernel_float_size(to));
        Bytes codes = code_bits(code) == 8 ? bytes_load(in) : codes_load_nibbles(in);
        if (code_bits(code) == 4 && code != KERNEL_INT4)
            codes = codes_swap_pairs(codes);
        UNROLL
        for (size_t i = 0; i < 4; i++, out += LANES * kernel_float_size(to))
            floats_store(
                out, codes_value(words_load_codes((const uint8_t *)&codes + i * LANES), code) * scale, to);
    }
    if (count)
        scalar_loops.dequantize(out, to, in, code, scale, count);
}

ELEMENT void dequantize_to(uint8_t *out, const uint8_t *in, KernelCode code, float scale, size_t count,
                           KernelFloat to)
{
    FOR_CODE(code, dequantize_as, out, in, scale, count, to);
}

static void dequantize(uint8_t *out, KernelFloat to, const uint8_t *in, KernelCode code, float scale,
                       size_t count)
{
    FOR_TYPE(to, dequantize_to, out, in, code, scale, count);
}

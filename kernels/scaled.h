/* The arithmetic of codes whose scales are stored apart from them. It is shared as element.h is. */
#pragma once

#include "kernels/element.h"

/* ---- Codes ---- */

ELEMENT unsigned code_bits(KernelCode code)
{
    return code == KERNEL_INT4 || code == KERNEL_UINT4 || code == KERNEL_E2M1 ? 4 : 8;
}

/* The bit at which the code of this index starts, in little-endian order. */
ELEMENT size_t code_position(KernelCode code, size_t index)
{
    return (code == KERNEL_INT4 ? index ^ 1 : index) * code_bits(code);
}

/* Of the code in the low bits of `field`. */
ELEMENT float code_value(uint32_t field, KernelCode code)
{
    uint32_t half = 1U << (code_bits(code) - 1);
    field &= 2 * half - 1;
    if (code == KERNEL_E4M3)
        return e4m3_value(field);
    if (code == KERNEL_E2M1)
        return small_float_value(field, 2, 1);
    return (float)((int)(code == KERNEL_INT8 || code == KERNEL_INT4 ? field ^ half : field) - (int)half);
}

/* ---- Schemes ---- */

ELEMENT KernelCode quant_code(KernelQuant quant)
{
    if (quant.scheme == KERNEL_PACKED)
        return quant.bits == 4 ? KERNEL_UINT4 : KERNEL_UINT8;
    if (quant.scheme == KERNEL_FP8 || quant.scheme == KERNEL_FP8_BLOCK)
        return KERNEL_E4M3;
    return quant.scheme == KERNEL_ROWWISE && quant.bits == 4 ? KERNEL_INT4 : KERNEL_INT8;
}

/* DeepSpeed writes 2^bits / (2 * absmax + 1e-5), and torch takes number / tensor as a reciprocal and a
 * product. */
ELEMENT float groupwise_multiplier(KernelQuant quant, float absmax)
{
    return 1.0F / (2.0F * absmax + 1e-5F) * (float)(1 << quant.bits);
}

/* compressed-tensors divides in the weights' type, and takes that type's epsilon for a zero. */
ELEMENT float scale_in_own_type(float absmax, float largest, KernelFloat type)
{
    float scale = element_rounded(absmax / largest, type);
    float epsilon = type == KERNEL_FP32 ? 0x1p-23F : type == KERNEL_FP16 ? 0x1p-10F : 0x1p-7F;
    return scale > 0 ? scale : epsilon;
}

ELEMENT float quant_scale(KernelQuant quant, float absmax)
{
    float limit = (float)(1 << (quant.bits - 1));
    switch (quant.scheme) {
    case KERNEL_GROUPWISE:
        return 1.0F / groupwise_multiplier(quant, absmax);
    case KERNEL_ROWWISE: /* GLM-130B divides in the weights' type and only then casts to fp16 */
        return element_rounded(element_rounded(absmax / (limit - 1.0F), quant.type), KERNEL_FP16);
    case KERNEL_PACKED:
        return scale_in_own_type(absmax, limit - 0.5F, quant.type);
    case KERNEL_FP8:
        return scale_in_own_type(absmax, E4M3_LARGEST, quant.type);
    default:
        return absmax / E4M3_LARGEST > 0 ? absmax / E4M3_LARGEST : 1.0F;
    }
}

/* What a group's weights are multiplied by (group-wise) or else divided by. A zero scale becomes infinity, so
 * that its row is all zeros. */
ELEMENT float quant_factor(KernelQuant quant, float absmax)
{
    if (quant.scheme == KERNEL_GROUPWISE)
        return groupwise_multiplier(quant, absmax);
    float scale = quant_scale(quant, absmax);
    return scale > 0 ? scale : fp32_value(FP32_INFINITY);
}

/* torch rounds a quotient to the weights' type if the scale has that type too. */
ELEMENT KernelFloat quotient_type(KernelQuant quant)
{
    bool is_alike = quant.scheme == KERNEL_PACKED || quant.scheme == KERNEL_FP8 ||
                    (quant.scheme == KERNEL_ROWWISE && quant.type == KERNEL_FP16);
    return is_alike ? quant.type : KERNEL_FP32;
}

/* A weight's code, with no bit set above it. */
ELEMENT uint32_t quant_field(KernelQuant quant, float factor, float weight)
{
    float scaled = quant.scheme == KERNEL_GROUPWISE ? weight * factor : weight / factor;
    if (quotient_type(quant) == KERNEL_FP16)
        scaled = fp16_value(fp16_bits(scaled));
    if (quotient_type(quant) == KERNEL_BF16)
        scaled = fp32_value(bf16_bits(scaled) << 16);
    if (quant_code(quant) == KERNEL_E4M3)
        return e4m3_bits(scaled);
    int limit = 1 << (quant.bits - 1);
    scaled = scaled > (float)-limit ? scaled : (float)-limit;
    scaled = scaled < (float)(limit - 1) ? scaled : (float)(limit - 1);
    uint32_t field = fp32_bits(scaled + ROUNDER) + (uint32_t)(quant.scheme == KERNEL_PACKED ? limit : 0);
    return field & ((1U << code_bits(quant_code(quant))) - 1);
}

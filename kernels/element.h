/* The arithmetic on one element, which defines every kernel's bits. The scalar back end and the GPU both run
 * this code; the vector back ends are held to it. It must be compiled without contraction into FMAs. */
#pragma once

#include "kernels/kernels.h"

#include <string.h>

#ifdef __CUDACC__
#define ELEMENT static __device__ __forceinline__
#else
#define ELEMENT static inline
#endif

enum {
    FP32_MAGNITUDE = 0x7fffffff,
    FP32_INFINITY = 0x7f800000,
    FP32_NAN = 0x7fc00000,
    FP16_INFINITY = 0x7c00,
    FP16_NAN = 0x7e00,
    BF16_NAN = 0x7fc0,
};

ELEMENT uint32_t fp32_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ELEMENT float fp32_value(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ELEMENT float fp16_value(uint32_t bits)
{
    uint32_t sign = (bits & 0x8000) << 16;
    uint32_t magnitude = bits & 0x7fff;
    if (magnitude >= FP16_INFINITY)
        return fp32_value(sign | FP32_INFINITY | magnitude << 13);
    if (magnitude < 0x400)
        return fp32_value(sign | fp32_bits((float)magnitude * 0x1p-24F));
    return fp32_value(sign | ((magnitude << 13) + ((127 - 15) << 23)));
}

/* Drops low bits, to nearest even. A carry out of the mantissa rightly raises the exponent. */
ELEMENT uint32_t shift_rounded(uint32_t bits, int count)
{
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

/* Of anything but a NaN. */
ELEMENT uint32_t fp16_bits(float value)
{
    uint32_t sign = fp32_bits(value) >> 16 & 0x8000;
    float magnitude = fp32_value(fp32_bits(value) & FP32_MAGNITUDE);
    if (magnitude >= 65520.0F)
        return sign | FP16_INFINITY;
    /* Just above one half, floats lie 2^-24 apart as fp16's subnormals do, so the addition rounds. */
    if (magnitude < 0x1p-14F)
        return sign | (fp32_bits(magnitude + 0.5F) - fp32_bits(0.5F));
    return sign | shift_rounded(fp32_bits(magnitude) - ((127 - 15) << 23), 13);
}

ELEMENT float element_value(uint32_t bits, KernelFloat type)
{
    if (type == KERNEL_FP16)
        return fp16_value(bits);
    return fp32_value(type == KERNEL_BF16 ? bits << 16 : bits);
}

ELEMENT uint32_t element_bits(float value, KernelFloat type)
{
    uint32_t bits = fp32_bits(value);
    bool is_nan = (bits & FP32_MAGNITUDE) > FP32_INFINITY;
    if (type == KERNEL_FP16)
        return is_nan ? (uint32_t)FP16_NAN : fp16_bits(value);
    if (type == KERNEL_BF16)
        return is_nan ? (uint32_t)BF16_NAN : shift_rounded(bits, 16);
    return is_nan ? (uint32_t)FP32_NAN : bits;
}

ELEMENT float element_rounded(float value, KernelFloat type)
{
    return element_value(element_bits(value, type), type);
}

/* The bits of |value|, which order as integers do. A NaN counts as infinity. */
ELEMENT uint32_t element_magnitude(float value)
{
    uint32_t magnitude = fp32_bits(value) & FP32_MAGNITUDE;
    return magnitude < FP32_INFINITY ? magnitude : (uint32_t)FP32_INFINITY;
}

/* DeepSpeed writes 2^bits / (2 * absmax + 1e-5), and torch takes number / tensor as a reciprocal and a
 * product. */
ELEMENT float groupwise_multiplier(KernelQuant quant, float absmax)
{
    return 1.0F / (2.0F * absmax + 1e-5F) * (float)(1 << quant.bits);
}

/* GLM-130B divides in the weights' type and only then casts to fp16. */
ELEMENT uint32_t rowwise_scale_bits(KernelQuant quant, float absmax)
{
    float largest = (float)((1 << (quant.bits - 1)) - 1);
    return element_bits(element_rounded(absmax / largest, quant.type), KERNEL_FP16);
}

/* What a group's weights are multiplied by (group-wise) or divided by (row-wise). A zero scale becomes
 * infinity, so that its row is all zeros. */
ELEMENT float quant_factor(KernelQuant quant, float absmax)
{
    if (quant.scheme == KERNEL_GROUPWISE)
        return groupwise_multiplier(quant, absmax);
    uint32_t scale = rowwise_scale_bits(quant, absmax);
    return fp16_value(scale ? scale : (uint32_t)FP16_INFINITY);
}

ELEMENT bool quant_is_packed(KernelQuant quant)
{
    return quant.scheme == KERNEL_ROWWISE && quant.bits == 4;
}

/* A weight's integer. In torch, fp16 over an fp16 scale is fp16, while bf16 and fp32 over it are fp32. */
ELEMENT int quant_code(KernelQuant quant, float factor, float weight)
{
    float scaled = quant.scheme == KERNEL_GROUPWISE ? weight * factor : weight / factor;
    if (quant.scheme == KERNEL_ROWWISE && quant.type == KERNEL_FP16)
        scaled = element_rounded(scaled, KERNEL_FP16);
    float limit = (float)(1 << (quant.bits - 1));
    scaled = scaled > -limit ? scaled : -limit;
    scaled = scaled < limit - 1.0F ? scaled : limit - 1.0F;
    /* Floats near 1.5 * 2^23 are whole numbers, so the addition rounds. */
    return (int)(scaled + 0x1.8p23F - 0x1.8p23F);
}

/* The two's complement number in the low `bits` bits of `field`. */
ELEMENT int code_value(uint32_t field, int bits)
{
    uint32_t sign = 1U << (bits - 1);
    return (int)(field & (sign - 1)) - (int)(field & sign);
}

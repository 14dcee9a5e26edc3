/* The arithmetic on one element, which defines every kernel's bits. The scalar back end and the GPU both run
 * this code, the GPU with its own instructions for conversions; the vector back ends are held to it. It must
 * be compiled without contraction into FMAs. */
#pragma once

#include "kernels/kernels.h"

#include <math.h>
#include <string.h>

#ifdef __CUDACC__
#define ELEMENT static __host__ __device__ __forceinline__
#define UNROLL _Pragma("unroll") /* an array stays in registers only if every index is a constant */
#else
#define ELEMENT static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 4")
#endif

/* Calls an inlined function with the type as a constant last argument, so that its loop has no branches. */
#define FOR_TYPE(type, function, ...)                             \
    ((type) == KERNEL_FP32   ? function(__VA_ARGS__, KERNEL_FP32) \
     : (type) == KERNEL_FP16 ? function(__VA_ARGS__, KERNEL_FP16) \
                             : function(__VA_ARGS__, KERNEL_BF16))

/* The same for a scheme, before the type; and for a code. */
#define FOR_SCHEME(quant, function, ...)                                                                  \
    ((quant).scheme == KERNEL_GROUPWISE ? FOR_TYPE((quant).type, function, __VA_ARGS__, KERNEL_GROUPWISE) \
     : (quant).scheme == KERNEL_ROWWISE ? FOR_TYPE((quant).type, function, __VA_ARGS__, KERNEL_ROWWISE)   \
     : (quant).scheme == KERNEL_PACKED  ? FOR_TYPE((quant).type, function, __VA_ARGS__, KERNEL_PACKED)    \
     : (quant).scheme == KERNEL_FP8     ? FOR_TYPE((quant).type, function, __VA_ARGS__, KERNEL_FP8)       \
                                        : FOR_TYPE((quant).type, function, __VA_ARGS__, KERNEL_FP8_BLOCK))

#define FOR_CODE(code, function, ...)                               \
    ((code) == KERNEL_INT8    ? function(__VA_ARGS__, KERNEL_INT8)  \
     : (code) == KERNEL_INT4  ? function(__VA_ARGS__, KERNEL_INT4)  \
     : (code) == KERNEL_UINT8 ? function(__VA_ARGS__, KERNEL_UINT8) \
     : (code) == KERNEL_UINT4 ? function(__VA_ARGS__, KERNEL_UINT4) \
     : (code) == KERNEL_E4M3  ? function(__VA_ARGS__, KERNEL_E4M3)  \
                              : function(__VA_ARGS__, KERNEL_E2M1))

enum {
    FP32_MAGNITUDE = 0x7fffffff,
    FP32_INFINITY = 0x7f800000,
    FP32_NAN = 0x7fc00000,
    FP16_INFINITY = 0x7c00,
    FP16_NAN = 0x7e00,
    BF16_NAN = 0x7fc0,
    E4M3_LARGEST = 448,
    E4M3_NAN = 0x7f,
};

/* Floats near this one are whole numbers, so adding it and taking it away again rounds. */
#define ROUNDER 0x1.8p23F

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
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)bits));
    return value;
#else
    uint32_t sign = (bits & 0x8000) << 16;
    uint32_t magnitude = bits & 0x7fff;
    if (magnitude >= FP16_INFINITY)
        return fp32_value(sign | FP32_INFINITY | magnitude << 13);
    if (magnitude < 0x400)
        return fp32_value(sign | fp32_bits((float)magnitude * 0x1p-24F));
    return fp32_value(sign | ((magnitude << 13) + ((127 - 15) << 23)));
#endif
}

/* Drops low bits, to nearest even. A carry out of the mantissa rightly raises the exponent. */
ELEMENT uint32_t shift_rounded(uint32_t bits, int count)
{
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

/* Of anything but a NaN. */
ELEMENT uint32_t fp16_bits(float value)
{
#ifdef __CUDA_ARCH__
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    uint32_t sign = fp32_bits(value) >> 16 & 0x8000;
    float magnitude = fp32_value(fp32_bits(value) & FP32_MAGNITUDE);
    if (magnitude >= 65520.0F)
        return sign | FP16_INFINITY;
    /* Just above one half, floats lie 2^-24 apart as fp16's subnormals do, so the addition rounds. */
    if (magnitude < 0x1p-14F)
        return sign | (fp32_bits(magnitude + 0.5F) - fp32_bits(0.5F));
    return sign | shift_rounded(fp32_bits(magnitude) - ((127 - 15) << 23), 13);
#endif
}

/* Likewise. */
ELEMENT uint32_t bf16_bits(float value)
{
#if __CUDA_ARCH__ >= 800
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    return shift_rounded(fp32_bits(value), 16);
#endif
}

/* Likewise. What is too large becomes the largest value. */
ELEMENT uint32_t e4m3_bits(float value)
{
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(value));
    return pair;
#else
    uint32_t sign = fp32_bits(value) >> 24 & 0x80;
    float magnitude = fp32_value(fp32_bits(value) & FP32_MAGNITUDE);
    magnitude = magnitude < (float)E4M3_LARGEST ? magnitude : (float)E4M3_LARGEST;
    /* Just above 2^14, floats lie 2^-9 apart as the subnormals do. */
    if (magnitude < 0x1p-6F)
        return sign | (fp32_bits(magnitude + 0x1p14F) - fp32_bits(0x1p14F));
    return sign | shift_rounded(fp32_bits(magnitude) - ((127 - 7) << 23), 20);
#endif
}

/* A float of a sign, `exponent` bits and `mantissa` bits, which has no infinity. */
ELEMENT float small_float_value(uint32_t bits, int exponent, int mantissa)
{
    int bias = (1 << (exponent - 1)) - 1;
    uint32_t magnitude = bits & ((1U << (exponent + mantissa)) - 1);
    uint32_t normal = (magnitude << (23 - mantissa)) + ((uint32_t)(127 - bias) << 23);
    uint32_t subnormal = fp32_bits((float)magnitude / (float)(1 << (bias + mantissa - 1)));
    return fp32_value((magnitude >> mantissa ? normal : subnormal) | bits >> (exponent + mantissa) << 31);
}

ELEMENT float e4m3_value(uint32_t bits)
{
#if __CUDA_ARCH__ >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((uint16_t)(bits & 0xff)));
    return fp16_value(halves);
#else
    return (bits & E4M3_NAN) == E4M3_NAN ? fp32_value(FP32_NAN) : small_float_value(bits, 4, 3);
#endif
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
        return is_nan ? (uint32_t)BF16_NAN : bf16_bits(value);
    return is_nan ? (uint32_t)FP32_NAN : bits;
}

ELEMENT float element_rounded(float value, KernelFloat type)
{
    return element_value(element_bits(value, type), type);
}

ELEMENT float element_load(const uint8_t *in, size_t index, KernelFloat type)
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

ELEMENT void element_store(uint8_t *out, size_t index, float value, KernelFloat type)
{
    uint32_t wide = element_bits(value, type);
    uint16_t narrow = (uint16_t)wide;
    if (type == KERNEL_FP32)
        memcpy(out + index * sizeof wide, &wide, sizeof wide);
    else
        memcpy(out + index * sizeof narrow, &narrow, sizeof narrow);
}

/* The bits of |value|, which order as integers do. A NaN counts as infinity. */
ELEMENT uint32_t element_magnitude(float value)
{
    uint32_t magnitude = fp32_bits(value) & FP32_MAGNITUDE;
    return magnitude < FP32_INFINITY ? magnitude : (uint32_t)FP32_INFINITY;
}

/* One element of a product. */
ELEMENT float product_element(const KernelProduct *product, size_t row, size_t column)
{
    const uint8_t *right = (const uint8_t *)product->right + column * sizeof(float);
    float sum = 0.0F;
    for (size_t k = 0; k < product->rank; k++) {
        float factor;
        memcpy(&factor, right + k * product->right_stride, sizeof factor);
        sum = fmaf(product->left[row * product->rank + k], factor, sum);
    }
    return sum * product->scale;
}

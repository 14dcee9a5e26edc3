/* The operations that vector_loops.h needs, in the NEON that every AArch64 processor has. */
#include "kernels/element.h"

#ifdef __aarch64__

#include <arm_neon.h>

enum { LANES = 4 };
typedef float32x4_t Floats;
typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));
typedef int32_t Mask __attribute__((vector_size(sizeof(Floats))));
typedef uint8x16_t Bytes;
typedef uint8x16_t Line;

ELEMENT Bytes bytes_zero(void)
{
    return vdupq_n_u8(0);
}

ELEMENT Bytes bytes_load(const uint8_t *in)
{
    return vld1q_u8(in);
}

ELEMENT Bytes bytes_max_magnitude(Bytes largest, Bytes floats, size_t size)
{
    if (size == 4)
        return (Bytes)vmaxq_u32((uint32x4_t)largest, (uint32x4_t)floats & vdupq_n_u32(FP32_MAGNITUDE));
    return (Bytes)vmaxq_u16((uint16x8_t)largest, (uint16x8_t)floats & vdupq_n_u16(0x7fff));
}

ELEMENT uint32_t bytes_largest(Bytes bytes, size_t size)
{
    return size == 4 ? vmaxvq_u32((uint32x4_t)bytes) : vmaxvq_u16((uint16x8_t)bytes);
}

ELEMENT Floats floats_load(const uint8_t *in, KernelFloat type)
{
    if (type == KERNEL_FP32)
        return (Floats)vld1q_u8(in);
    if (type == KERNEL_FP16)
        return vcvt_f32_f16((float16x4_t)vld1_u8(in));
    return (Floats)vshll_n_u16((uint16x4_t)vld1_u8(in), 16);
}

ELEMENT uint16x4_t floats_to_bf16(Floats values)
{
    uint32x4_t odd = vshrq_n_u32((uint32x4_t)values, 16) & vdupq_n_u32(1);
    return vaddhn_u32((uint32x4_t)values, odd + vdupq_n_u32(0x7fff));
}

/* The canonical fp32 NaN narrows to the canonical NaN of either other type. */
ELEMENT void floats_store(uint8_t *out, Floats values, KernelFloat type)
{
    values = vbslq_f32(vceqq_f32(values, values), values, (Floats)vdupq_n_u32(FP32_NAN));
    if (type == KERNEL_FP32)
        vst1q_u8(out, (Bytes)values);
    else if (type == KERNEL_FP16)
        vst1_u8(out, (uint8x8_t)vcvt_f16_f32(values));
    else
        vst1_u8(out, (uint8x8_t)floats_to_bf16(values));
}

ELEMENT Floats floats_all(float value)
{
    return vdupq_n_f32(value);
}

ELEMENT Floats floats_select(Mask mask, Floats chosen, Floats other)
{
    return vbslq_f32((uint32x4_t)mask, chosen, other);
}

ELEMENT Floats floats_clamp(Floats values, float least, float most)
{
    return vminnmq_f32(vmaxnmq_f32(values, floats_all(least)), floats_all(most));
}

ELEMENT Floats floats_sqrt(Floats values)
{
    return vsqrtq_f32(values);
}

ELEMENT Words words_max(Words a, Words b)
{
    return (Words)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b);
}

ELEMENT void floats_transpose(Floats *out, const Floats *square)
{
    float32x4x2_t even = vzipq_f32(square[0], square[2]);
    float32x4x2_t odd = vzipq_f32(square[1], square[3]);
    for (int half = 0; half < 2; half++, out += 2) {
        out[0] = vzip1q_f32(even.val[half], odd.val[half]);
        out[1] = vzip2q_f32(even.val[half], odd.val[half]);
    }
}

ELEMENT Floats floats_multiply_add(Floats values, float factor, Floats sums)
{
    return vfmaq_n_f32(sums, values, factor);
}

ELEMENT Floats floats_through_fp16(Floats values)
{
    return vcvt_f32_f16(vcvt_f16_f32(values));
}

ELEMENT Words words_load_codes(const uint8_t *in)
{
    uint32_t codes;
    memcpy(&codes, in, sizeof codes);
    return (Words)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(codes))));
}

ELEMENT Bytes codes_round(const Floats values[4])
{
    int16x8_t front = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(values[0])), vcvtnq_s32_f32(values[1]));
    int16x8_t back = vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(values[2])), vcvtnq_s32_f32(values[3]));
    return (Bytes)vqmovn_high_s16(vqmovn_s16(front), back);
}

ELEMENT Bytes codes_clamp(Bytes codes, int limit)
{
    int8x16_t raised = vmaxq_s8((int8x16_t)codes, vdupq_n_s8((int8_t)-limit));
    return (Bytes)vminq_s8(raised, vdupq_n_s8((int8_t)(limit - 1)));
}

ELEMENT void codes_store_nibbles(uint8_t *out, Bytes codes)
{
    uint8x8_t first = vmovn_u16((uint16x8_t)codes);
    uint8x8_t second = vshrn_n_u16((uint16x8_t)codes, 8);
    vst1_u8(out, vsli_n_u8(second, first, 4));
}

ELEMENT Bytes codes_load_nibbles(const uint8_t *in)
{
    int8x8_t pairs = (int8x8_t)vld1_u8(in);
    int8x8x2_t codes = vzip_s8(vshr_n_s8(pairs, 4), vshr_n_s8(vshl_n_s8(pairs, 4), 4));
    return (Bytes)vcombine_s8(codes.val[0], codes.val[1]);
}

ELEMENT void line_zip(Line zipped[2], Line a, Line b, size_t size)
{
    if (size == 1) {
        zipped[0] = vzip1q_u8(a, b);
        zipped[1] = vzip2q_u8(a, b);
    } else if (size == 2) {
        zipped[0] = (Line)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
        zipped[1] = (Line)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
    } else {
        zipped[0] = (Line)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
        zipped[1] = (Line)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
    }
}

#include "kernels/cpu/vector_loops.h"

const Loops neon_loops = {"neon",   cast,       add,    divide,    absmax,
                          quantize, dequantize, encode, transpose, multiply};

#endif

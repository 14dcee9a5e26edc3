/* The layouts of GGUF's blocks. It is shared as element.h is.
 *
 * Encoding takes a span of 256 weights at a time, which is one block of a K-quant or eight of the others. A
 * span's groups, of 32 weights or under Q6_K of 16, go through three steps. Within a step they are
 * independent, so a group is one lane of a vector, or one thread of a GPU.
 *
 *     group_fit()                       the group's best scale and offset       block_fit.h
 *     group_round(), group_codes()      these as the block stores them, and the codes for those
 *     group_pack()                      the group's share of the bytes
 */
#pragma once

#include "kernels/element.h"

enum { SPAN = 256, MOST_GROUPS = 16, LARGEST_GROUP = 32, MOST_SPAN_BYTES = 8 * 34 };

/* Calls an inlined function with the format as a constant last argument. */
#define FOR_BLOCK(format, function, ...)                            \
    ((format) == KERNEL_Q8_0   ? function(__VA_ARGS__, KERNEL_Q8_0) \
     : (format) == KERNEL_Q4_0 ? function(__VA_ARGS__, KERNEL_Q4_0) \
     : (format) == KERNEL_Q5_0 ? function(__VA_ARGS__, KERNEL_Q5_0) \
     : (format) == KERNEL_Q5_1 ? function(__VA_ARGS__, KERNEL_Q5_1) \
     : (format) == KERNEL_Q4_K ? function(__VA_ARGS__, KERNEL_Q4_K) \
     : (format) == KERNEL_Q5_K ? function(__VA_ARGS__, KERNEL_Q5_K) \
                               : function(__VA_ARGS__, KERNEL_Q6_K))

/* Whether a block is a whole span. */
ELEMENT bool block_is_searched(KernelBlock format)
{
    return format >= KERNEL_Q4_K;
}

ELEMENT size_t block_bytes(KernelBlock format)
{
    switch (format) {
    case KERNEL_Q8_0:
        return 2 + 32;
    case KERNEL_Q4_0:
        return 2 + 16;
    case KERNEL_Q5_0:
        return 2 + 4 + 16;
    case KERNEL_Q5_1:
        return 4 + 4 + 16;
    case KERNEL_Q4_K:
        return 4 + 12 + 128;
    case KERNEL_Q5_K:
        return 4 + 12 + 32 + 128;
    default:
        return 128 + 64 + 16 + 2;
    }
}

ELEMENT size_t group_size(KernelBlock format)
{
    return format == KERNEL_Q6_K ? 16 : 32;
}

ELEMENT size_t span_groups(KernelBlock format)
{
    return SPAN / group_size(format);
}

ELEMENT size_t span_bytes(KernelBlock format)
{
    return block_bytes(format) * (block_is_searched(format) ? 1 : span_groups(format));
}

/* What the steps hand on. A weight is about scale * code + offset. */
typedef struct {
    float scales[MOST_GROUPS];
    float offsets[MOST_GROUPS];
    uint32_t codes[SPAN / 4]; /* four to a word: the first word of every group, then the second, and so on */
} Span;

ELEMENT uint32_t span_codes(const Span *span, size_t group, size_t word, KernelBlock format)
{
    return span->codes[word * span_groups(format) + group];
}

/* ---- Rounding a K-quant's scales ---- */

/* A group's scale is d * a, and its offset -dmin * b. The block has one d and one dmin, in fp16. */
typedef struct {
    uint32_t d, dmin;
    int a, b;
} Rounded;

ELEMENT int round_within(float value, float least, float most)
{
    value = value > least ? value : least;
    return (int)((value < most ? value : most) + ROUNDER - ROUNDER);
}

ELEMENT Rounded round_with_offset(const Span *span, size_t group)
{
    float scale = 0, depth = 0;
    UNROLL
    for (size_t i = 0; i < 8; i++) {
        scale = span->scales[i] > scale ? span->scales[i] : scale;
        depth = -span->offsets[i] > depth ? -span->offsets[i] : depth;
    }
    Rounded rounded = {fp16_bits(scale / 63.0F), fp16_bits(depth / 63.0F),
                       round_within(63.0F / scale * span->scales[group], 0, 63),
                       round_within(63.0F / depth * -span->offsets[group], 0, 63)};
    return rounded;
}

/* Below this magnitude, Q6_K takes a group or a block for zeros. */
#define NEGLIGIBLE 1e-15F

ELEMENT Rounded round_signed(const Span *span, size_t group)
{
    float peak = 0;
    UNROLL
    for (size_t i = 0; i < 16; i++)
        peak = fabsf(span->scales[i]) > fabsf(peak) ? span->scales[i] : peak;
    Rounded rounded = {0, 0, 0, 0};
    if (fabsf(peak) >= NEGLIGIBLE) {
        rounded.d = fp16_bits(1.0F / (-128.0F / peak));
        rounded.a = round_within(-128.0F / peak * span->scales[group], -128, 127);
    }
    return rounded;
}

/* The scale and offset for which a group's codes are taken. The small blocks keep those of the fit. */
ELEMENT void group_round(const Span *span, size_t group, float *scale, float *offset, KernelBlock format)
{
    *scale = span->scales[group];
    *offset = span->offsets[group];
    if (!block_is_searched(format))
        return;
    Rounded rounded = format == KERNEL_Q6_K ? round_signed(span, group) : round_with_offset(span, group);
    *scale = fp16_value(rounded.d) * (float)rounded.a;
    *offset = -(fp16_value(rounded.dmin) * (float)rounded.b);
}

/* ---- Packing ---- */

/* On a GPU, `out` is even. */
ELEMENT void put_half(uint8_t *out, uint32_t value)
{
#ifdef __CUDA_ARCH__
    *(uint16_t *)out = (uint16_t)value;
#else
    memcpy(out, &value, sizeof(uint16_t));
#endif
}

ELEMENT void put_word(uint8_t *out, uint32_t value)
{
#ifdef __CUDA_ARCH__
    put_half(out, value);
    put_half(out + 2, value >> 16);
#else
    memcpy(out, &value, sizeof value);
#endif
}

/* Four bytes, each with the low nibble of one code below that of another. */
ELEMENT uint32_t nibbles(uint32_t low, uint32_t high)
{
    return (low & 0x0f0f0f0f) | (high & 0x0f0f0f0f) << 4;
}

/*     Q8_0    d | 32 codes
 *     Q4_0    d | 16 bytes, with code j in the low nibble and code j + 16 in the high
 *     Q5_0    d | bit 4 of each code | 16 such bytes
 *     Q5_1    d | offset | bit 4 of each code | 16 such bytes
 */
ELEMENT void pack_small(uint8_t *block, const Span *span, size_t group, KernelBlock format)
{
    put_half(block, fp16_bits(span->scales[group]));
    if (format == KERNEL_Q5_1)
        put_half(block + 2, fp16_bits(span->offsets[group]));
    uint8_t *last = block + block_bytes(format) - 16;
    uint32_t fifth_bits = 0;
    UNROLL
    for (size_t word = 0; word < 4; word++) {
        uint32_t front = span_codes(span, group, word, format);
        uint32_t back = span_codes(span, group, word + 4, format);
        if (format == KERNEL_Q8_0)
            put_word(block + 2 + 4 * word, front);
        put_word(last + 4 * word, format == KERNEL_Q8_0 ? back : nibbles(front, back));
        /* The product gathers one bit from each byte in its top nibble. */
        fifth_bits |= (front >> 4 & 0x01010101) * 0x10204080 >> 28 << 4 * word;
        fifth_bits |= (back >> 4 & 0x01010101) * 0x10204080 >> 28 << (4 * word + 16);
    }
    if (format == KERNEL_Q5_0 || format == KERNEL_Q5_1)
        put_word(last - 4, fifth_bits);
}

/*     d | dmin | 12 bytes of a and b | Q5_K only: 32 bytes, with bit 4 of group g's codes in bit g | 4 x 32
 * bytes
 *
 * Each of the last runs has an even group in its low nibbles, and the next in its high ones. For g < 4:
 *
 *     byte g        a[g + 4] bits 5-4, a[g]
 *     byte g + 4    b[g + 4] bits 5-4, b[g]
 *     byte g + 8    b[g + 4] bits 3-0, a[g + 4] bits 3-0
 */
ELEMENT void pack_with_offset(uint8_t *block, const Span *span, size_t group, KernelBlock format)
{
    if (group < 4) {
        Rounded own = round_with_offset(span, group);
        Rounded later = round_with_offset(span, group + 4);
        if (group == 0)
            put_word(block, own.d | own.dmin << 16);
        block[4 + group] = (uint8_t)(own.a | later.a >> 4 << 6);
        block[8 + group] = (uint8_t)(own.b | later.b >> 4 << 6);
        block[12 + group] = (uint8_t)((later.a & 0xf) | later.b << 4);
    }
    uint32_t fifth_bits = 0;
    UNROLL
    for (size_t other = 0; other < 8; other++)
        fifth_bits |= (span_codes(span, other, group, format) >> 4 & 0x01010101) << other;
    if (format == KERNEL_Q5_K)
        put_word(block + 16 + 4 * group, fifth_bits);
    size_t even = group / 2 * 2;
    UNROLL
    for (size_t i = 0; i < 4; i++) {
        size_t word = group % 2 * 4 + i;
        put_word(block + block_bytes(format) - 128 + 16 * group + 4 * i,
                 nibbles(span_codes(span, even, word, format), span_codes(span, even + 1, word, format)));
    }
}

/*     2 x 64 low bytes | 2 x 32 high bytes | 16 of a | d
 *
 * Each half of the block is four quarters of 32 codes. Low byte j has the low nibbles of code j of quarters 0
 * and 2, and byte j + 32 those of quarters 1 and 3. High byte j has the top two bits of all four.
 */
ELEMENT void pack_signed(uint8_t *block, const Span *span, size_t group)
{
    size_t half = group / 8;
    size_t word = group % 8;
    uint32_t quarters[4];
    uint32_t high = 0;
    UNROLL
    for (size_t i = 0; i < 4; i++) {
        quarters[i] = span_codes(span, 8 * half + 2 * i + word / 4, word % 4, KERNEL_Q6_K);
        high |= (quarters[i] >> 4 & 0x03030303) << 2 * i;
    }
    put_word(block + 64 * half + 4 * word, nibbles(quarters[0], quarters[2]));
    put_word(block + 64 * half + 32 + 4 * word, nibbles(quarters[1], quarters[3]));
    put_word(block + 128 + 4 * group, high);
    Rounded rounded = round_signed(span, group);
    block[192 + group] = (uint8_t)rounded.a;
    if (group == 0)
        put_half(block + 208, rounded.d);
}

/* `out` is the span's first byte. */
ELEMENT void group_pack(uint8_t *out, const Span *span, size_t group, KernelBlock format)
{
    if (format == KERNEL_Q6_K)
        pack_signed(out, span, group);
    else if (block_is_searched(format))
        pack_with_offset(out, span, group, format);
    else
        pack_small(out + group * block_bytes(format), span, group, format);
}

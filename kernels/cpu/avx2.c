/* The operations that vector_loops.h needs, in AVX2, F16C and FMA. Only this file is compiled for them. */
#include "kernels/element.h"

#include <immintrin.h>

enum { LANES = 8 };
typedef __m256 Floats;
typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));
typedef int32_t Mask __attribute__((vector_size(sizeof(Floats))));
typedef __m256i Bytes;
typedef __m128i Line;

ELEMENT Bytes bytes_zero(void)
{
    return _mm256_setzero_si256();
}

ELEMENT Bytes bytes_load(const uint8_t *in)
{
    return _mm256_loadu_si256((const __m256i_u *)in);
}

ELEMENT Bytes bytes_max_magnitude(Bytes largest, Bytes floats, size_t size)
{
    if (size == 4)
        return _mm256_max_epu32(largest, floats & _mm256_set1_epi32(FP32_MAGNITUDE));
    return _mm256_max_epu16(largest, floats & _mm256_set1_epi16(0x7fff));
}

ELEMENT uint32_t bytes_largest(Bytes bytes, size_t size)
{
    Line low = _mm256_castsi256_si128(bytes);
    Line high = _mm256_extracti128_si256(bytes, 1);
    if (size == 2)
        return (uint16_t)~_mm_cvtsi128_si32(_mm_minpos_epu16(~_mm_max_epu16(low, high)));
    Line four = _mm_max_epu32(low, high);
    Line two = _mm_max_epu32(four, _mm_srli_si128(four, 8));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(two, _mm_srli_si128(two, 4)));
}

ELEMENT Floats floats_load(const uint8_t *in, KernelFloat type)
{
    if (type == KERNEL_FP32)
        return (Floats)bytes_load(in);
    Line halves = _mm_loadu_si128((const __m128i_u *)in);
    if (type == KERNEL_FP16)
        return _mm256_cvtph_ps(halves);
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

ELEMENT Line floats_to_bf16(Floats values)
{
    Bytes odd = _mm256_srli_epi32((Bytes)values, 16) & _mm256_set1_epi32(1);
    Bytes half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    Bytes rounded = _mm256_srli_epi32(_mm256_add_epi32((Bytes)values, half), 16);
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

/* The canonical fp32 NaN narrows to the canonical NaN of either other type. */
ELEMENT void floats_store(uint8_t *out, Floats values, KernelFloat type)
{
    Floats is_nan = _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
    values = _mm256_blendv_ps(values, (Floats)_mm256_set1_epi32(FP32_NAN), is_nan);
    if (type == KERNEL_FP32)
        _mm256_storeu_si256((__m256i_u *)out, (Bytes)values);
    else if (type == KERNEL_FP16)
        _mm_storeu_si128((__m128i_u *)out, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    else
        _mm_storeu_si128((__m128i_u *)out, floats_to_bf16(values));
}

ELEMENT Floats floats_all(float value)
{
    return _mm256_set1_ps(value);
}

ELEMENT Floats floats_select(Mask mask, Floats chosen, Floats other)
{
    return _mm256_blendv_ps(other, chosen, (Floats)mask);
}

ELEMENT Floats floats_clamp(Floats values, float least, float most)
{
    return _mm256_min_ps(_mm256_max_ps(values, floats_all(least)), floats_all(most));
}

ELEMENT Floats floats_sqrt(Floats values)
{
    return _mm256_sqrt_ps(values);
}

ELEMENT Words words_max(Words a, Words b)
{
    return (Words)_mm256_max_epu32((Bytes)a, (Bytes)b);
}

/* Transposes the four squares of 4 x 4, and then swaps the two that lie off the diagonal. */
ELEMENT void floats_transpose(Floats *out, const Floats *square)
{
    Floats pairs[8], fours[8];
    UNROLL
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
    }
    UNROLL
    for (int i = 0; i < 8; i += 2) {
        int first = i / 4 * 4 + i / 2 % 2;
        fours[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        out[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        out[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}

ELEMENT Floats floats_multiply_add(Floats values, float factor, Floats sums)
{
    return _mm256_fmadd_ps(values, _mm256_set1_ps(factor), sums);
}

ELEMENT Floats floats_through_fp16(Floats values)
{
    return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

ELEMENT Words words_load_codes(const uint8_t *in)
{
    return (Words)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u *)in));
}

ELEMENT Bytes codes_round(const Floats values[4])
{
    Bytes front = _mm256_packs_epi32(_mm256_cvtps_epi32(values[0]), _mm256_cvtps_epi32(values[1]));
    Bytes back = _mm256_packs_epi32(_mm256_cvtps_epi32(values[2]), _mm256_cvtps_epi32(values[3]));
    /* Packing works within each 128-bit half, which leaves the runs of four out of order. */
    Bytes order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    return _mm256_permutevar8x32_epi32(_mm256_packs_epi16(front, back), order);
}

ELEMENT Bytes codes_clamp(Bytes codes, int limit)
{
    codes = _mm256_max_epi8(codes, _mm256_set1_epi8((char)-limit));
    return _mm256_min_epi8(codes, _mm256_set1_epi8((char)(limit - 1)));
}

ELEMENT void codes_store_nibbles(uint8_t *out, Bytes codes)
{
    /* Each pair becomes 16 * first + 1 * second. */
    Bytes pairs = _mm256_maddubs_epi16(codes & _mm256_set1_epi8(0xf), _mm256_set1_epi16(0x0110));
    Line packed = _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
    _mm_storeu_si128((__m128i_u *)out, packed);
}

ELEMENT Bytes codes_load_nibbles(const uint8_t *in)
{
    Bytes pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i_u *)in));
    Bytes nibbles = (_mm256_srli_epi16(pairs, 4) | _mm256_slli_epi16(pairs, 8)) & _mm256_set1_epi8(0xf);
    Bytes sign = _mm256_set1_epi8(8);
    return _mm256_sub_epi8(nibbles ^ sign, sign);
}

ELEMENT void line_zip(Line zipped[2], Line a, Line b, size_t size)
{
    if (size == 1) {
        zipped[0] = _mm_unpacklo_epi8(a, b);
        zipped[1] = _mm_unpackhi_epi8(a, b);
    } else if (size == 2) {
        zipped[0] = _mm_unpacklo_epi16(a, b);
        zipped[1] = _mm_unpackhi_epi16(a, b);
    } else {
        zipped[0] = _mm_unpacklo_epi32(a, b);
        zipped[1] = _mm_unpackhi_epi32(a, b);
    }
}

#include "kernels/cpu/vector_loops.h"

const Loops avx2_loops = {"avx2",   cast,       add,    divide,    absmax,
                          quantize, dequantize, encode, transpose, multiply};

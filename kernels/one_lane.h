/* The operations that block_fit.h needs, on a vector of one lane: for the scalar back end and the GPU. */
#pragma once

#include "kernels/element.h"

enum { LANES = 1 };
typedef float Floats;
typedef uint32_t Words;
typedef int Mask;

ELEMENT Floats floats_all(float value)
{
    return value;
}

ELEMENT Floats floats_select(Mask mask, Floats chosen, Floats other)
{
    return mask ? chosen : other;
}

/* A NaN becomes `least`. */
ELEMENT Floats floats_clamp(Floats values, float least, float most)
{
#ifdef __CUDA_ARCH__
    return fminf(fmaxf(values, least), most);
#else
    values = values > least ? values : least;
    return values < most ? values : most;
#endif
}

ELEMENT Floats floats_sqrt(Floats values)
{
    return sqrtf(values);
}

ELEMENT Words floats_bits(Floats values)
{
    return fp32_bits(values);
}

ELEMENT Floats floats_of_bits(Words bits)
{
    return fp32_value(bits);
}

/* Towards zero, in two's complement. */
ELEMENT Words floats_truncate(Floats values)
{
    return (Words)(int32_t)values;
}

ELEMENT Words words_max(Words a, Words b)
{
    return a > b ? a : b;
}

ELEMENT void words_store(uint32_t *out, Words words)
{
    *out = words;
}

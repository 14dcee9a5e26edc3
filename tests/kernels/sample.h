/* Random inputs, the same for the same seed. Running out of memory aborts. */
#pragma once

#include "kernels/kernels.h"

typedef struct {
    uint64_t state;
} Random;

uint64_t random_below(Random *random, uint64_t limit);

/* From 1 to `limit`, with small sizes as likely as large ones. */
size_t random_size(Random *random, size_t limit);

void random_bytes(Random *random, uint8_t *out, size_t size);

/* Any bit pattern, favouring ties, subnormals, infinities and NaNs. */
void random_floats(Random *random, uint8_t *out, size_t count, KernelFloat type);

/* Finite values up to about 2^exponent, with runs of zeros, and few enough digits to make ties. */
void random_weights(Random *random, uint8_t *out, size_t count, KernelFloat type, int exponent);

/* Zeroed memory, for free(). */
void *sample_allocate(size_t size);

/* Bytes scattered over parts of odd runs, strides and alignments. Each part's memory ends with its last byte
 * in the window, so that a sanitizer sees any read beyond. */
typedef struct {
    KernelInput input;
    KernelPart *parts;
    uint8_t **blocks;
} Scattered;

Scattered scattered_make(Random *random, const uint8_t *bytes, size_t size);
void scattered_free(Scattered *scattered);

/* One call of a kernel, in the form that the CPU and the GPU both take. */
#pragma once

#include "kernels/kernels.h"

typedef enum {
    OP_GATHER,
    OP_TRANSPOSE,
    OP_CAST,
    OP_REDUCE,
    OP_ABSMAX,
    OP_QUANTIZE,
    OP_DEQUANTIZE,
    OP_COUNT
} Operation;

/* What to compute, free of pointers so that it can go to a GPU as it is. */
typedef struct {
    Operation operation;
    unsigned in_bits;  /* of one element; gather and transpose count bytes */
    unsigned out_bits; /* zero for absmax */
    KernelFloat from;
    KernelFloat to;
    KernelQuant quant;
    float divisor; /* of a reduction's sum */
} Formula;

typedef struct {
    Formula formula;
    const KernelInput *inputs; /* several only in a reduction */
    size_t input_count;
    void *out;           /* for absmax, a float for each group */
    KernelGroups groups; /* of size zero where the operation has none */
    const void *scales;  /* for each group: a float absmax to quantize, an fp16 to dequantize */
    KernelMatrix matrix;
} Job;

static inline size_t size_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t divide_up(size_t count, size_t step)
{
    return count / step + (count % step != 0);
}

static inline size_t job_elements(const Job *job)
{
    return job->inputs->length * 8 / job->formula.in_bits;
}

static inline size_t job_input_bytes(const Job *job)
{
    return job->inputs->length * job->input_count;
}

static inline uint8_t *job_output_at(const Job *job, size_t element)
{
    return (uint8_t *)job->out + element * job->formula.out_bits / 8;
}

/* Raises an absmax to the given magnitude bits. Atomic, since pieces of a job may share a group. */
static inline void absmax_raise(void *absmax, uint32_t magnitude)
{
    typedef uint32_t __attribute__((may_alias)) FloatBits;
    FloatBits *bits = (FloatBits *)absmax;
    uint32_t seen = __atomic_load_n(bits, __ATOMIC_RELAXED);
    while (seen < magnitude) {
        if (__atomic_compare_exchange_n(bits, &seen, magnitude, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            break;
    }
}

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
    OP_ADD_PRODUCT,
    OP_ENCODE,
    OP_SEARCH, /* encoding K-quants; apart, since the GPU may win one of the two and lose the other */
    OP_COUNT
} Operation;

/* What to compute, free of pointers so that it can go to a GPU as it is. */
typedef struct {
    Operation operation;
    unsigned in_bits;  /* of one element; gather and transpose count bytes */
    unsigned out_bits; /* zero for absmax and for blocks */
    KernelFloat from;
    KernelFloat to;
    KernelQuant quant;
    KernelCode code; /* to dequantize */
    KernelBlock block;
    float divisor; /* of a reduction's sum */
} Formula;

typedef struct {
    Formula formula;
    const KernelInput *inputs; /* several only in a reduction */
    size_t input_count;
    void *out;           /* for absmax, a float for each group */
    KernelGroups groups; /* of size zero where the operation has none */
    const float *scales; /* for each group: its absmax to quantize, its scale to dequantize */
    KernelMatrix matrix;
    KernelProduct product; /* its input is one part, with a run for each row */
    size_t out_stride;     /* only for a product */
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

static inline bool makes_blocks(const Formula *formula)
{
    return formula->operation == OP_ENCODE || formula->operation == OP_SEARCH;
}

static inline size_t output_bytes(const Formula *formula, size_t elements)
{
    if (makes_blocks(formula))
        return elements / kernel_block_elements(formula->block) * kernel_block_bytes(formula->block);
    return elements * formula->out_bits / 8;
}

static inline uint8_t *job_output_at(const Job *job, size_t element)
{
    return (uint8_t *)job->out + output_bytes(&job->formula, element);
}

/* Where an element of a product's input is, and where its result goes. */
static inline const uint8_t *job_input_cell(const Job *job, size_t row, size_t column)
{
    const KernelPart *in = job->inputs->parts;
    return (const uint8_t *)in->data + row * in->stride + column * job->formula.in_bits / 8;
}

static inline uint8_t *job_output_cell(const Job *job, size_t row, size_t column)
{
    return job_output_at(job, column) + row * job->out_stride;
}

/* The block of a product that starts at this element, and has at most this many rows and columns. */
static inline KernelProduct product_block(KernelProduct product, size_t row, size_t column, size_t rows,
                                          size_t columns)
{
    product.rows = size_min(rows, product.rows - row);
    product.columns = size_min(columns, product.columns - column);
    product.left += row * product.rank;
    product.right = (const uint8_t *)product.right + column * sizeof(float);
    return product;
}

#include "kernels/cuda/transfer.h"

#include "kernels/cursor.h"
#include "kernels/scaled.h"

#include <assert.h>
#include <string.h>

static size_t round_up(size_t size, size_t step)
{
    return divide_up(size, step) * step;
}

/* Each factor may take a quarter of a transfer, and the matrix the rest. */
static Transfers plan_product(const Job *job)
{
    const KernelProduct *product = &job->product;
    size_t quarter = TRANSFER_DATA / 4 / sizeof(float);
    size_t side = quarter / product->rank / GRID_STRIP * GRID_STRIP;
    size_t columns = size_min(round_up(product->columns, GRID_STRIP), side);
    size_t rows = size_min(2 * quarter / columns, side);
    size_t count = divide_up(product->rows, rows) * divide_up(product->columns, columns);
    return (Transfers){job, count, .rows = rows, .columns = columns};
}

Transfers transfers_plan(const Job *job)
{
    enum { UNIT = 256 }; /* elements: whole blocks of any format, and whole vectors at any width */
    if (job->formula.operation == OP_ADD_PRODUCT)
        return plan_product(job);
    size_t in_bits = job->formula.in_bits * job->input_count;
    size_t bits = in_bits > job->formula.out_bits ? in_bits : job->formula.out_bits;
    size_t elements = (size_t)TRANSFER_DATA * 8 / bits / UNIT * UNIT;
    if (job_elements(job) * bits / 8 > TRANSFER_LEAST)
        elements = size_min(elements, round_up(divide_up(job_elements(job), 2), UNIT));
    if (job->groups.size && job->groups.size < elements)
        elements = size_min(elements, (TRANSFER_GROUPS - 1) * job->groups.size / UNIT * UNIT);
    return (Transfers){job, divide_up(job_elements(job), elements), .elements = elements};
}

/* Takes the next `size` bytes of the staged input, and returns their offset. */
static uint32_t reserve(Transfer *transfer, size_t size)
{
    size_t offset = transfer->in_bytes;
    transfer->in_bytes += round_up(size, GRID_VECTOR);
    assert(transfer->in_bytes <= TRANSFER_IN_BYTES - TRANSFER_SPARE);
    return (uint32_t)offset;
}

static void stage_factors(Transfer *transfer, uint8_t *staging, const Job *job, size_t first_element)
{
    size_t position = job->groups.first + first_element;
    size_t in_first = job->groups.size - position % job->groups.size;
    const float *scales = job->scales + position / job->groups.size;

    /* Groups longer than the transfer are shortened around their one boundary, so that 32 bits will do. */
    KernelGroups groups = {.size = size_min(job->groups.size, transfer->grid.elements)};
    groups.first = groups.size - size_min(in_first, groups.size);
    transfer->grid.group = divisor_of((uint32_t)groups.size);
    transfer->grid.group_first = (uint32_t)groups.first;

    size_t count = kernel_group_count(groups, transfer->grid.elements);
    transfer->grid.factors_offset = reserve(transfer, count * sizeof(float));
    float *factors = (float *)(staging + transfer->grid.factors_offset);
    for (size_t i = 0; i < count; i++)
        factors[i] =
            job->formula.operation == OP_QUANTIZE ? quant_factor(job->formula.quant, scales[i]) : scales[i];
}

static void stage_elements(Transfer *transfer, uint8_t *staging, const Transfers *transfers, size_t index)
{
    const Job *job = transfers->job;
    size_t first = index * transfers->elements;
    size_t elements = size_min(transfers->elements, job_elements(job) - first);
    size_t size = elements * job->formula.in_bits / 8;
    for (size_t i = 0; i < job->input_count; i++) {
        Cursor cursor = cursor_at(&job->inputs[i], first * job->formula.in_bits / 8);
        cursor_copy(&cursor, staging + reserve(transfer, size), size);
    }
    transfer->grid.elements = (uint32_t)elements;
    transfer->grid.replica_stride = (uint32_t)round_up(size, GRID_VECTOR);
    if (job->groups.size)
        stage_factors(transfer, staging, job, first);
    transfer->out = job_output_at(job, first);
    transfer->rows = 1;
    transfer->run = transfer->pitch = output_bytes(&job->formula, elements);
}

static uint32_t stage_rows(Transfer *transfer, uint8_t *staging, KernelPart part, size_t rows, size_t pitch)
{
    uint32_t offset = reserve(transfer, rows * pitch);
    for (size_t row = 0; row < rows; row++)
        memcpy(staging + offset + row * pitch, (const uint8_t *)part.data + row * part.stride, part.run);
    return offset;
}

/* The matrix's block comes first, then its rows of the left factor and its columns of the right. */
static void stage_product(Transfer *transfer, uint8_t *staging, const Transfers *transfers, size_t index)
{
    const Job *job = transfers->job;
    size_t across = divide_up(job->product.columns, transfers->columns);
    size_t row = index / across * transfers->rows;
    size_t column = index % across * transfers->columns;
    KernelProduct block = product_block(job->product, row, column, transfers->rows, transfers->columns);
    size_t width = round_up(block.columns, GRID_STRIP);
    size_t in_size = job->formula.in_bits / 8;
    KernelPart in = {job_input_cell(job, row, column), block.columns * in_size, job->inputs->parts->stride};
    KernelPart left = {block.left, block.rows * block.rank * sizeof(float), 0};
    KernelPart right = {block.right, block.columns * sizeof(float), block.right_stride};
    stage_rows(transfer, staging, in, block.rows, width * in_size);
    transfer->grid.left_offset = stage_rows(transfer, staging, left, 1, left.run);
    transfer->grid.right_offset = stage_rows(transfer, staging, right, block.rank, width * sizeof(float));
    transfer->grid.elements = (uint32_t)(block.rows * width);
    assert((uint32_t)width > 0);
    transfer->grid.group = divisor_of((uint32_t)width);
    transfer->grid.rank = (uint32_t)block.rank;
    transfer->grid.scale = block.scale;
    transfer->out = job_output_cell(job, row, column);
    transfer->rows = block.rows;
    transfer->run = output_bytes(&job->formula, block.columns);
    transfer->pitch = output_bytes(&job->formula, width);
}

Transfer transfer_stage(const Transfers *transfers, size_t index, uint8_t *staging)
{
    const Job *job = transfers->job;
    Transfer transfer = {.grid = {.formula = job->formula, .replica_count = (uint32_t)job->input_count}};
    if (job->formula.operation == OP_ADD_PRODUCT)
        stage_product(&transfer, staging, transfers, index);
    else
        stage_elements(&transfer, staging, transfers, index);
    transfer.out_bytes = transfer.rows * transfer.pitch;
    return transfer;
}

void transfer_deliver(const Transfer *transfer, const Job *job, const uint8_t *results)
{
    for (size_t row = 0; row < transfer->rows; row++)
        memcpy(transfer->out + row * job->out_stride, results + row * transfer->pitch, transfer->run);
}

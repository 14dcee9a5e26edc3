/* Checks each call's contract and turns it into a job. */
#include "kernels/kernels.h"

#include "kernels/device.h"
#include "kernels/scaled.h"

#include <assert.h>

static unsigned float_bits(KernelFloat type)
{
    return 8 * (unsigned)kernel_float_size(type);
}

static Job job_of(Operation operation, void *out, unsigned out_bits, const KernelInput *in, unsigned in_bits)
{
    assert(in->length * 8 % in_bits == 0);
    return (Job){
        .formula = {.operation = operation, .in_bits = in_bits, .out_bits = out_bits},
        .inputs = in,
        .input_count = 1,
        .out = out,
    };
}

static void job_set_groups(Job *job, KernelGroups groups, const float *scales)
{
    assert(groups.first < groups.size);
    if (job->formula.in_bits == 4 || job->formula.out_bits == 4)
        assert(groups.size % 2 == 0 && groups.first % 2 == 0 && job_elements(job) % 2 == 0);
    job->groups = groups;
    job->scales = scales;
}

float kernel_float_load(const void *array, size_t index, KernelFloat type)
{
    return element_load(array, index, type);
}

void kernel_float_store(void *array, size_t index, float value, KernelFloat type)
{
    element_store(array, index, value, type);
}

bool kernel_gather(KernelDevice *device, void *out, const KernelInput *in)
{
    Job job = job_of(OP_GATHER, out, 8, in, 8);
    return device_run(device, &job);
}

bool kernel_cast(KernelDevice *device, void *out, KernelFloat to, const KernelInput *in, KernelFloat from)
{
    if (from == to)
        return kernel_gather(device, out, in);
    Job job = job_of(OP_CAST, out, float_bits(to), in, float_bits(from));
    job.formula.from = from;
    job.formula.to = to;
    return device_run(device, &job);
}

bool kernel_reduce(KernelDevice *device, void *out, const KernelInput *inputs, size_t count, KernelFloat type,
                   KernelReduction reduction)
{
    assert(count >= 1 && count <= 4096);
    for (size_t i = 1; i < count; i++)
        assert(inputs[i].length == inputs[0].length);
    Job job = job_of(OP_REDUCE, out, float_bits(type), inputs, float_bits(type));
    job.input_count = count;
    job.formula.from = type;
    job.formula.to = type;
    job.formula.divisor = reduction == KERNEL_MEAN ? (float)count : 1.0F;
    return device_run(device, &job);
}

bool kernel_transpose(KernelDevice *device, void *out, const KernelInput *in, KernelMatrix matrix)
{
    assert(in->length == 0 || in->length % (matrix.rows * matrix.columns * matrix.item_size) == 0);
    if (matrix.rows == 1 || matrix.columns == 1)
        return kernel_gather(device, out, in);
    Job job = job_of(OP_TRANSPOSE, out, 8, in, 8);
    job.matrix = matrix;
    return device_run(device, &job);
}

bool kernel_add_product(KernelDevice *device, void *out, size_t out_stride, KernelFloat to, KernelPart in,
                        KernelFloat from, KernelProduct product)
{
    assert(product.rank >= 1 && product.rank <= KERNEL_MAX_RANK);
    assert(in.run == product.columns * kernel_float_size(from));
    KernelInput rows = {&in, 1, 0, product.rows * in.run};
    Job job = job_of(OP_ADD_PRODUCT, out, float_bits(to), &rows, float_bits(from));
    job.formula.from = from;
    job.formula.to = to;
    job.product = product;
    job.out_stride = out_stride;
    return device_run(device, &job);
}

bool kernel_absmax(KernelDevice *device, float *absmax, const KernelInput *in, KernelFloat type,
                   KernelGroups groups)
{
    Job job = job_of(OP_ABSMAX, absmax, 0, in, float_bits(type));
    job.formula.from = type;
    job_set_groups(&job, groups, NULL);
    return device_run(device, &job);
}

unsigned kernel_code_bits(KernelCode code)
{
    return code_bits(code);
}

bool kernel_can_quantize(KernelQuant quant, float absmax)
{
    return isfinite(absmax) && (quant.scheme != KERNEL_ROWWISE || isfinite(quant_scale(quant, absmax)));
}

float kernel_quant_scale(KernelQuant quant, float absmax)
{
    return quant_scale(quant, absmax);
}

KernelFloat kernel_quant_scale_type(KernelQuant quant)
{
    if (quant.scheme == KERNEL_GROUPWISE || quant.scheme == KERNEL_FP8_BLOCK)
        return KERNEL_FP32;
    return quant.scheme == KERNEL_ROWWISE ? KERNEL_FP16 : quant.type;
}

KernelCode kernel_quant_code(KernelQuant quant)
{
    return quant_code(quant);
}

bool kernel_quantize(KernelDevice *device, void *out, const KernelInput *in, KernelQuant quant,
                     KernelGroups groups, const float *absmax)
{
    assert(quant.bits >= 2 && quant.bits <= 8);
    assert(quant.scheme == KERNEL_GROUPWISE || (unsigned)quant.bits == code_bits(quant_code(quant)));
    Job job = job_of(OP_QUANTIZE, out, code_bits(quant_code(quant)), in, float_bits(quant.type));
    job.formula.from = quant.type;
    job.formula.quant = quant;
    job_set_groups(&job, groups, absmax);
    return device_run(device, &job);
}

bool kernel_dequantize(KernelDevice *device, void *out, KernelFloat to, const KernelInput *in,
                       KernelCode code, KernelGroups groups, const float *scales)
{
    Job job = job_of(OP_DEQUANTIZE, out, float_bits(to), in, code_bits(code));
    job.formula.to = to;
    job.formula.code = code;
    job_set_groups(&job, groups, scales);
    return device_run(device, &job);
}

bool kernel_encode(KernelDevice *device, void *out, KernelBlock format, const KernelInput *in,
                   KernelFloat from)
{
    Job job = job_of(kernel_block_is_searched(format) ? OP_SEARCH : OP_ENCODE, out, 0, in, float_bits(from));
    assert(job_elements(&job) % kernel_block_elements(format) == 0);
    job.formula.from = from;
    job.formula.block = format;
    return device_run(device, &job);
}

/* Checks each call's contract and turns it into a job. */
#include "kernels/kernels.h"

#include "kernels/device.h"
#include "kernels/element.h"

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

static void job_set_groups(Job *job, KernelGroups groups, const void *scales)
{
    assert(groups.first < groups.size);
    if (job->formula.in_bits == 4 || job->formula.out_bits == 4)
        assert(groups.size % 2 == 0 && groups.first % 2 == 0 && job_elements(job) % 2 == 0);
    job->groups = groups;
    job->scales = scales;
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

bool kernel_absmax(KernelDevice *device, float *absmax, const KernelInput *in, KernelFloat type,
                   KernelGroups groups)
{
    Job job = job_of(OP_ABSMAX, absmax, 0, in, float_bits(type));
    job.formula.from = type;
    job_set_groups(&job, groups, NULL);
    return device_run(device, &job);
}

bool kernel_can_quantize(KernelQuant quant, float absmax)
{
    if (element_magnitude(absmax) == FP32_INFINITY)
        return false;
    return quant.scheme == KERNEL_GROUPWISE || rowwise_scale_bits(quant, absmax) != FP16_INFINITY;
}

float kernel_groupwise_scale(KernelQuant quant, float absmax)
{
    return 1.0F / groupwise_multiplier(quant, absmax);
}

uint16_t kernel_rowwise_scale(KernelQuant quant, float absmax)
{
    return (uint16_t)rowwise_scale_bits(quant, absmax);
}

bool kernel_quantize(KernelDevice *device, void *out, const KernelInput *in, KernelQuant quant,
                     KernelGroups groups, const float *absmax)
{
    assert(quant.bits >= 2 && quant.bits <= 8);
    assert(quant.scheme == KERNEL_GROUPWISE || quant.bits == 4 || quant.bits == 8);
    Job job = job_of(OP_QUANTIZE, out, quant_is_packed(quant) ? 4 : 8, in, float_bits(quant.type));
    job.formula.from = quant.type;
    job.formula.quant = quant;
    job_set_groups(&job, groups, absmax);
    return device_run(device, &job);
}

bool kernel_dequantize(KernelDevice *device, void *out, KernelFloat to, const KernelInput *in, int bits,
                       KernelGroups rows, const void *scales)
{
    assert(bits == 4 || bits == 8);
    Job job = job_of(OP_DEQUANTIZE, out, float_bits(to), in, (unsigned)bits);
    job.formula.to = to;
    job_set_groups(&job, rows, scales);
    return device_run(device, &job);
}

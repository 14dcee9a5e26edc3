#include "tests/kernels/reference.h"

#include <math.h>
#include <string.h>

static const struct {
    int mantissa_bits;
    int bias;
} formats[] = {[KERNEL_FP32] = {23, 127}, [KERNEL_FP16] = {10, 15}, [KERNEL_BF16] = {7, 127}};

/* The power of two at or below the value, but no lower than that of the smallest normal number. */
static int exponent_of(double value, KernelFloat type)
{
    int lowest = 1 - formats[type].bias;
    return value == 0 || ilogb(value) < lowest ? lowest : ilogb(value);
}

double reference_round(double value, KernelFloat type)
{
    if (!isfinite(value))
        return value;
    int last_place = exponent_of(value, type) - formats[type].mantissa_bits;
    double rounded = ldexp(rint(ldexp(value, -last_place)), last_place);
    return exponent_of(rounded, type) > formats[type].bias ? copysign(INFINITY, value) : rounded;
}

double reference_load(const uint8_t *array, size_t index, KernelFloat type)
{
    size_t size = kernel_float_size(type);
    uint32_t bits = 0;
    memcpy(&bits, array + index * size, size);
    int width = formats[type].mantissa_bits;
    int top = 2 * formats[type].bias + 1;
    int field = (int)(bits >> width) & top;
    uint32_t mantissa = bits & ((1U << width) - 1);
    double sign = bits >> (8 * size - 1) ? -1 : 1;
    if (field == top)
        return mantissa ? NAN : sign * INFINITY;
    if (field == 0)
        return sign * ldexp(mantissa, 1 - formats[type].bias - width);
    return sign * ldexp(mantissa + (1U << width), field - formats[type].bias - width);
}

void reference_store(uint8_t *array, size_t index, double value, KernelFloat type)
{
    size_t size = kernel_float_size(type);
    int width = formats[type].mantissa_bits;
    double magnitude = fabs(reference_round(value, type));
    uint32_t bits = (uint32_t)(2 * formats[type].bias + 1) << width;
    if (isfinite(magnitude)) {
        int exponent = exponent_of(magnitude, type);
        bits = (uint32_t)(exponent + formats[type].bias - 1) << width;
        bits += (uint32_t)ldexp(magnitude, width - exponent);
    }
    if (isnan(value))
        bits |= 1U << (width - 1);
    else if (signbit(value))
        bits |= 1U << (8 * size - 1);
    memcpy(array + index * size, &bits, size);
}

static double multiplier(KernelQuant quant, double absmax)
{
    float range = (float)((float)(2 * absmax) + (double)1e-5F);
    return (float)ldexp((float)(1.0 / range), quant.bits);
}

double reference_scale(KernelQuant quant, double absmax)
{
    if (quant.scheme == KERNEL_GROUPWISE)
        return (float)(1 / multiplier(quant, absmax));
    float quotient = (float)(absmax / (ldexp(1, quant.bits - 1) - 1));
    return reference_round(reference_round(quotient, quant.type), KERNEL_FP16);
}

int reference_code(KernelQuant quant, double absmax, double weight)
{
    double scaled = (float)(weight * multiplier(quant, absmax));
    if (quant.scheme == KERNEL_ROWWISE) {
        double scale = reference_scale(quant, absmax);
        scaled = scale == 0 ? 0 : (float)(weight / scale);
        if (quant.type == KERNEL_FP16)
            scaled = reference_round(scaled, KERNEL_FP16);
    }
    double limit = ldexp(1, quant.bits - 1);
    return (int)fmin(fmax(rint(scaled), -limit), limit - 1);
}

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
    double limit = ldexp(1, quant.bits - 1);
    if (quant.scheme == KERNEL_GROUPWISE)
        return (float)(1 / multiplier(quant, absmax));
    if (quant.scheme == KERNEL_ROWWISE)
        return reference_round(reference_round((float)(absmax / (limit - 1)), quant.type), KERNEL_FP16);
    double scale = (float)(absmax / (quant.scheme == KERNEL_PACKED ? limit - 0.5 : 448));
    if (quant.scheme == KERNEL_FP8_BLOCK)
        return scale == 0 ? 1 : scale;
    scale = reference_round(scale, quant.type);
    return scale == 0 ? ldexp(1, -formats[quant.type].mantissa_bits) : scale;
}

double reference_value(unsigned field, KernelCode code)
{
    static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    unsigned exponent = field / 8 % 16;
    switch (code) {
    case KERNEL_INT8:
        return field < 128 ? field : field - 256.0;
    case KERNEL_INT4:
        return field < 8 ? field : field - 16.0;
    case KERNEL_UINT8:
        return field - 128.0;
    case KERNEL_UINT4:
        return field - 8.0;
    case KERNEL_E2M1:
        return field < 8 ? e2m1[field] : -e2m1[field - 8];
    default:
        if (field % 128 == 127)
            return NAN;
        return (field < 128 ? 1 : -1) *
               (exponent ? ldexp(8 + field % 8, (int)exponent - 10) : ldexp(field % 8, -9));
    }
}

/* The nearest code, or of two the even one. */
static unsigned e4m3_of(double value)
{
    double magnitude = fmin(fabs(value), 448);
    int last_place = (magnitude < 0x1p-6 ? -6 : ilogb(magnitude)) - 3;
    return (unsigned)(8 * (last_place + 9) + (int)rint(ldexp(magnitude, -last_place))) +
           (signbit(value) ? 128 : 0);
}

unsigned reference_code(KernelQuant quant, double absmax, double weight)
{
    double scaled = (float)(weight * multiplier(quant, absmax));
    if (quant.scheme != KERNEL_GROUPWISE) {
        double scale = reference_scale(quant, absmax);
        scaled = scale == 0 ? 0 : (float)(weight / scale);
    }
    if (quant.scheme == KERNEL_PACKED || quant.scheme == KERNEL_FP8 ||
        (quant.scheme == KERNEL_ROWWISE && quant.type == KERNEL_FP16))
        scaled = reference_round(scaled, quant.type);
    if (quant.scheme == KERNEL_FP8 || quant.scheme == KERNEL_FP8_BLOCK)
        return e4m3_of(scaled);
    double limit = ldexp(1, quant.bits - 1);
    return (unsigned)(int)(fmin(fmax(rint(scaled), -limit), limit - 1) +
                           (quant.scheme == KERNEL_PACKED ? limit : 0));
}

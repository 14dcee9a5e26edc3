#include "tests/kernels/properties.h"

#include "kernels/device.h"
#include "tests/kernels/reference.h"
#include "tests/kernels/sample.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MARGIN = 64, UNTOUCHED = 0xa5, MOST_REPLICAS = 5 };

/* A property fills `in` and `expected`, and has the kernel write to `out`. Each has room for any kernel. */
typedef struct {
    KernelDevice *device;
    Random random;
    size_t count;
    KernelFloat type;
    uint8_t *in;
    uint8_t *out;
    uint8_t *expected;
    Scattered inputs[MOST_REPLICAS];
    size_t input_count;
} Case;

typedef bool Property(Case *test);

/* The first `size` bytes of `in`, as a kernel's input. */
static const KernelInput *scatter(Case *test, size_t size)
{
    Scattered *scattered = &test->inputs[test->input_count++];
    *scattered = scattered_make(&test->random, test->in, size);
    return &scattered->input;
}

static const KernelInput *scatter_floats(Case *test)
{
    return scatter(test, test->count * kernel_float_size(test->type));
}

static KernelGroups random_groups(Case *test, size_t unit)
{
    size_t size = random_size(&test->random, 2 * test->count + 1);
    size_t first = random_below(&test->random, size);
    size_t beyond_32_bits = random_below(&test->random, 16) ? 0 : (size_t)1 << 33;
    return (KernelGroups){unit * (beyond_32_bits + size), unit * (beyond_32_bits + first)};
}

static size_t group_of(KernelGroups groups, size_t element)
{
    return (groups.first + element) / groups.size;
}

static bool gather(Case *test)
{
    random_bytes(&test->random, test->in, test->count);
    memcpy(test->expected, test->in, test->count);
    return kernel_gather(test->device, test->out, scatter(test, test->count));
}

static bool cast_to(Case *test, KernelFloat to)
{
    for (size_t i = 0; i < test->count; i++)
        reference_store(test->expected, i, reference_load(test->in, i, test->type), to);
    if (to == test->type)
        memcpy(test->expected, test->in, test->count * kernel_float_size(to));
    return kernel_cast(test->device, test->out, to, scatter_floats(test), test->type);
}

static bool cast(Case *test)
{
    random_floats(&test->random, test->in, test->count, test->type);
    return cast_to(test, (KernelFloat)random_below(&test->random, 3));
}

static bool reduce(Case *test)
{
    size_t replicas = 1 + random_below(&test->random, MOST_REPLICAS);
    KernelReduction reduction = random_below(&test->random, 2) ? KERNEL_MEAN : KERNEL_SUM;
    bool wild = random_below(&test->random, 2);
    KernelInput inputs[MOST_REPLICAS];
    float *sums = sample_allocate(test->count * sizeof *sums);
    for (size_t replica = 0; replica < replicas; replica++) {
        if (wild)
            random_floats(&test->random, test->in, test->count, test->type);
        else
            random_weights(&test->random, test->in, test->count, test->type, (int)replica);
        inputs[replica] = *scatter_floats(test);
        for (size_t i = 0; i < test->count; i++) {
            double value = reference_load(test->in, i, test->type);
            sums[i] = (float)(replica ? sums[i] + value : value);
        }
    }
    double divisor = reduction == KERNEL_MEAN ? (double)replicas : 1;
    for (size_t i = 0; i < test->count; i++)
        reference_store(test->expected, i, (float)(sums[i] / divisor), test->type);
    free(sums);
    return kernel_reduce(test->device, test->out, inputs, replicas, test->type, reduction);
}

static bool transpose_as(Case *test, KernelMatrix matrix)
{
    size_t items = matrix.rows * matrix.columns;
    size_t total = (4 * test->count + 16) / matrix.item_size / items * items;
    random_bytes(&test->random, test->in, total * matrix.item_size);
    for (size_t i = 0; i < total; i++) {
        size_t place = i / items * items + i % matrix.columns * matrix.rows + i % items / matrix.columns;
        memcpy(test->expected + place * matrix.item_size, test->in + i * matrix.item_size, matrix.item_size);
    }
    return kernel_transpose(test->device, test->out, scatter(test, total * matrix.item_size), matrix);
}

static bool transpose(Case *test)
{
    size_t room = 4 * test->count + 16;
    KernelMatrix matrix;
    matrix.item_size = random_below(&test->random, 2) ? (size_t)1 << random_below(&test->random, 3)
                                                      : random_size(&test->random, room / 4);
    matrix.rows = random_size(&test->random, room / matrix.item_size);
    matrix.columns = random_size(&test->random, room / matrix.item_size / matrix.rows);
    return transpose_as(test, matrix);
}

static bool transpose_large_matrix(Case *test)
{
    return transpose_as(test, (KernelMatrix){777, 701, 2});
}

static bool transpose_large_items(Case *test)
{
    return transpose_as(test, (KernelMatrix){2, 2, test->count - 3});
}

/* An absmax for each group, as earlier windows left it: zero or `earlier`. For free(). */
static float *earlier_maxima(Case *test, KernelGroups groups, double earlier)
{
    size_t count = kernel_group_count(groups, test->count);
    float *maxima = sample_allocate(count * sizeof *maxima);
    for (size_t i = 0; i < count; i++)
        maxima[i] = random_below(&test->random, 4) ? 0 : (float)earlier;
    return maxima;
}

static void raise_maxima(const Case *test, KernelGroups groups, float *maxima)
{
    for (size_t i = 0; i < test->count; i++) {
        float value = (float)reference_load(test->in, i, test->type);
        float *entry = &maxima[group_of(groups, i)];
        *entry = isnan(value) ? INFINITY : fmaxf(*entry, fabsf(value));
    }
}

static bool absmax(Case *test)
{
    KernelGroups groups = random_groups(test, 1);
    random_weights(&test->random, test->in, test->count, test->type, 0);
    for (size_t i = 0; i < test->count; i += random_size(&test->random, 4 * test->count))
        random_floats(&test->random, test->in + i * kernel_float_size(test->type), 1, test->type);

    size_t size = kernel_group_count(groups, test->count) * sizeof(float);
    float *found = earlier_maxima(test, groups, 0.75);
    float *maxima = memcpy(sample_allocate(size), found, size);
    raise_maxima(test, groups, maxima);
    bool ran = kernel_absmax(test->device, found, scatter_floats(test), test->type, groups);
    memcpy(test->expected, maxima, size);
    memcpy(test->out, found, size);
    free(maxima);
    free(found);
    return ran;
}

static bool scale_is_right(KernelQuant quant, float absmax)
{
    double scale = kernel_quant_scale(quant, absmax);
    return kernel_can_quantize(quant, absmax) && scale == reference_scale(quant, absmax) &&
           scale == reference_round(scale, kernel_quant_scale_type(quant));
}

/* Moves some weights to where a small error shows: halfway between two codes, or the end of the range. */
static void sharpen_weights(Case *test, KernelQuant quant, KernelGroups groups, const float *maxima)
{
    for (size_t i = 0; i < test->count; i += random_size(&test->random, 8)) {
        double absmax = maxima[group_of(groups, i)];
        unsigned code = (unsigned)random_below(&test->random, 1U << quant.bits);
        double steps = code + 0.5;
        if (kernel_quant_code(quant) == KERNEL_E4M3)
            steps =
                (reference_value(code % 126, KERNEL_E4M3) + reference_value(code % 126 + 1, KERNEL_E4M3)) / 2;
        double weight = fmin(steps * reference_scale(quant, absmax), absmax);
        reference_store(test->in, i, random_below(&test->random, 2) ? weight : -weight, test->type);
    }
}

static bool quantize(Case *test, KernelQuant quant, int exponent)
{
    bool packed = quant.scheme != KERNEL_GROUPWISE && quant.bits == 4;
    test->count -= packed ? test->count % 2 : 0;
    KernelGroups groups = random_groups(test, packed ? 2 : 1);
    random_weights(&test->random, test->in, test->count, test->type, exponent);
    float *maxima = earlier_maxima(test, groups, reference_round(ldexp(1.2, exponent), test->type));
    raise_maxima(test, groups, maxima);
    sharpen_weights(test, quant, groups, maxima);

    bool held = true;
    for (size_t i = 0; i < kernel_group_count(groups, test->count); i++)
        held &= scale_is_right(quant, maxima[i]);
    for (size_t i = 0; i < test->count; i++) {
        double weight = reference_load(test->in, i, test->type);
        unsigned code = reference_code(quant, maxima[group_of(groups, i)], weight);
        if (packed && quant.scheme == KERNEL_PACKED)
            test->expected[i / 2] = (uint8_t)(test->expected[i / 2] >> 4 | code << 4);
        else if (packed)
            test->expected[i / 2] = (uint8_t)(test->expected[i / 2] << 4 | (code & 0xf));
        else
            test->expected[i] = (uint8_t)code;
    }
    held &= kernel_quantize(test->device, test->out, scatter_floats(test), quant, groups, maxima);
    free(maxima);
    return held;
}

/* From weights whose row-wise scale is zero, through subnormal scales, to the largest fp16. */
static int random_exponent(Case *test)
{
    return (int)random_below(&test->random, 42) - 26;
}

static bool quantize_groups(Case *test)
{
    KernelQuant quant = {KERNEL_GROUPWISE, 2 + (int)random_below(&test->random, 7), test->type};
    bool extreme = test->type != KERNEL_FP16 && random_below(&test->random, 8) == 0;
    return quantize(test, quant, extreme ? 124 + (int)random_below(&test->random, 4) : random_exponent(test));
}

static bool quantize_rows(Case *test)
{
    KernelQuant quant = {KERNEL_ROWWISE, random_below(&test->random, 2) ? 8 : 4, test->type};
    return quantize(test, quant, random_exponent(test));
}

static bool quantize_for_servers(Case *test)
{
    KernelQuant quant = {KERNEL_PACKED + random_below(&test->random, 3), 8, test->type};
    if (quant.scheme == KERNEL_PACKED && random_below(&test->random, 2))
        quant.bits = 4;
    bool extreme = test->type != KERNEL_FP16 && random_below(&test->random, 8) == 0;
    return quantize(test, quant,
                    extreme ? (int)random_below(&test->random, 20) - 135 : random_exponent(test));
}

static bool dequantize(Case *test)
{
    KernelCode code = (KernelCode)random_below(&test->random, KERNEL_E2M1 + 1);
    size_t per_byte = code == KERNEL_INT4 || code == KERNEL_UINT4 || code == KERNEL_E2M1 ? 2 : 1;
    size_t size = test->count / per_byte;
    KernelGroups groups = random_groups(test, per_byte);
    size_t group_count = kernel_group_count(groups, size * per_byte);
    float *scales = sample_allocate(group_count * sizeof *scales);
    random_floats(&test->random, (uint8_t *)scales, group_count, KERNEL_FP32);
    if (random_below(&test->random, 2))
        random_weights(&test->random, (uint8_t *)scales, group_count, KERNEL_FP32, random_exponent(test));
    random_bytes(&test->random, test->in, size);
    for (size_t i = 0; i < size * per_byte; i++) {
        bool is_high = (i % 2 == 1) != (code == KERNEL_INT4);
        unsigned field = per_byte == 1 ? test->in[i] : is_high ? test->in[i / 2] / 16 : test->in[i / 2] % 16;
        float value = (float)(reference_value(field, code) * scales[group_of(groups, i)]);
        reference_store(test->expected, i, value, test->type);
    }
    bool ran =
        kernel_dequantize(test->device, test->out, test->type, scatter(test, size), code, groups, scales);
    free(scales);
    return ran;
}

/* The scalar loops are the reference for blocks; the mounts' tests hold these to llama.cpp. */
static bool encode_as(Case *test, KernelBlock format)
{
    size_t size = kernel_block_elements(format);
    size_t item = kernel_float_size(test->type);
    test->count = test->count / size * size;
    for (size_t first = 0, count; first < test->count; first += count) {
        count = random_size(&test->random, test->count - first);
        bool is_tiny = random_below(&test->random, 8) == 0;
        int exponent = is_tiny ? -(int)random_below(&test->random, 140) : random_exponent(test);
        random_weights(&test->random, test->in + first * item, count, test->type, exponent);
        if (random_below(&test->random, 16) == 0)
            random_floats(&test->random, test->in + first * item, 1, test->type);
    }
    KernelDevice *scalar = kernel_device_open("cpu", NULL, NULL);
    device_set_loops(scalar, &scalar_loops);
    kernel_encode(scalar, test->expected, format, KERNEL_PLAIN(test->in, test->count * item), test->type);
    kernel_device_close(scalar);

    size_t sound = 0;
    while (sound < test->count && fabs(reference_load(test->in, sound, test->type)) <= 65504)
        sound++;
    return kernel_find_unsound_block(test->expected, test->count / size, format) == sound / size &&
           kernel_encode(test->device, test->out, format, scatter_floats(test), test->type);
}

static bool encode(Case *test)
{
    return encode_as(test, (KernelBlock)random_below(&test->random, KERNEL_Q5_1 + 1));
}

static bool search(Case *test)
{
    test->count %= 20000; /* more than two pieces */
    return encode_as(test, KERNEL_Q4_K + random_below(&test->random, 3));
}

static bool search_all(Case *test)
{
    return encode_as(test, KERNEL_Q4_K + test->type);
}

static void fill_factor(Case *test, void *values, size_t count, bool wild)
{
    if (wild)
        random_floats(&test->random, values, count, KERNEL_FP32);
    else
        random_weights(&test->random, values, count, KERNEL_FP32, -1);
}

/* The rows of the input, the output and the right factor all have gaps between them. */
static bool add_product_of(Case *test, size_t rows, size_t columns, size_t rank)
{
    KernelFloat to = random_below(&test->random, 2) ? test->type : KERNEL_FP32;
    bool wild = random_below(&test->random, 4) == 0;
    size_t pitch = columns + random_below(&test->random, 2);
    size_t in_size = kernel_float_size(test->type);
    float *left = sample_allocate(rows * rank * sizeof *left);
    uint8_t *block = sample_allocate(1 + rank * pitch * sizeof(float));
    uint8_t *right = block + 1;
    fill_factor(test, left, rows * rank, wild);
    fill_factor(test, right, rank * pitch, false);
    random_weights(&test->random, test->in, rows * pitch, test->type, 0);

    KernelProduct product = {rows, columns, rank, left, right, pitch * sizeof(float), 1.7F};
    for (size_t i = 0; i < rows * pitch; i++) {
        if (i % pitch == columns)
            continue;
        float sum = 0;
        for (size_t k = 0; k < rank; k++) {
            float factor;
            memcpy(&factor, right + (k * pitch + i % pitch) * sizeof factor, sizeof factor);
            sum = fmaf(left[i / pitch * rank + k], factor, sum);
        }
        double term = (float)((double)sum * product.scale);
        reference_store(test->expected, i, (float)(term + reference_load(test->in, i, test->type)), to);
    }
    KernelPart in = {test->in, columns * in_size, pitch * in_size};
    bool ran = kernel_add_product(test->device, test->out, pitch * kernel_float_size(to), to, in, test->type,
                                  product);
    free(left);
    free(block);
    return ran;
}

static bool add_product(Case *test)
{
    size_t columns = random_size(&test->random, test->count / 2 + 1);
    return add_product_of(test, test->count / (columns + 1), columns, random_size(&test->random, 12));
}

static bool add_product_of_highest_rank(Case *test)
{
    return add_product_of(test, 67, 69, KERNEL_MAX_RANK); /* four transfers on a GPU */
}

/* Compares the whole output buffer, so a write before or after the result shows too. */
static bool run_case(Case test, Property *property, const char *name)
{
    uint64_t seed = test.random.state;
    size_t size = 4 * test.count + 3 * MARGIN;
    size_t start = MARGIN + random_below(&test.random, 32);
    uint8_t *out = memset(sample_allocate(size), UNTOUCHED, size);
    uint8_t *expected = memset(sample_allocate(size), UNTOUCHED, size);
    test.in = sample_allocate(size);
    test.out = out + start;
    test.expected = expected + start;

    bool held = property(&test);
    if (!held)
        fprintf(stderr, "%s, seed %" PRIu64 ": a wrong scale or a failed call: %s\n", name, seed,
                kernel_device_error(test.device));
    for (size_t i = 0; held && i < size; i++) {
        held = out[i] == expected[i];
        if (!held)
            fprintf(stderr, "%s, seed %" PRIu64 ", %zu elements of type %d: byte %td is %#x, not %#x\n", name,
                    seed, test.count, (int)test.type, (ptrdiff_t)(i - start), out[i], expected[i]);
    }
    for (size_t i = 0; i < test.input_count; i++)
        scattered_free(&test.inputs[i]);
    free(test.in);
    free(out);
    free(expected);
    return held;
}

bool properties_hold(KernelDevice *device, uint64_t seed, size_t least, size_t most)
{
    static const struct {
        const char *name;
        Property *property;
    } all[] = {
        {"gather", gather},
        {"cast", cast},
        {"reduce", reduce},
        {"transpose", transpose},
        {"absmax", absmax},
        {"quantize groups", quantize_groups},
        {"quantize rows", quantize_rows},
        {"dequantize", dequantize},
        {"add product", add_product},
        {"quantize for servers", quantize_for_servers},
        {"encode", encode},
        {"search", search},
    };
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        Case test = {.device = device, .random = {seed * 100 + i}, .type = (KernelFloat)(seed % 3)};
        test.count = least + random_size(&test.random, most - least + 1) - 1;
        if (!run_case(test, all[i].property, all[i].name))
            return false;
    }
    return true;
}

static void fill_with_every_half(Case *test)
{
    for (size_t i = 0; i < test->count; i++)
        memcpy(test->in + 2 * i, &(uint16_t){(uint16_t)i}, 2);
}

static bool widen_every_half(Case *test)
{
    fill_with_every_half(test);
    return cast_to(test, KERNEL_FP32);
}

static bool swap_every_half(Case *test)
{
    fill_with_every_half(test);
    return cast_to(test, test->type == KERNEL_FP16 ? KERNEL_BF16 : KERNEL_FP16);
}

/* The scale rounds down to the least subnormal, so the quotients overshoot on both sides. */
static bool quantize_tiny_rows(Case *test)
{
    return quantize(test, (KernelQuant){KERNEL_ROWWISE, 4, test->type}, -21);
}

static bool cast_every_tie(Case *test)
{
    KernelFloat to = test->type;
    for (size_t i = 0; i < test->count; i++) {
        uint16_t pair[2] = {(uint16_t)(i / 3), (uint16_t)(i / 3 - 1)};
        double value = reference_load((uint8_t *)pair, 0, to);
        double below = reference_load((uint8_t *)pair, 1, to);
        if (isinf(value))
            value = copysign(ldexp(2, ilogb(below)), below);
        float tie = (float)((value + below) / 2);
        float values[3] = {tie, nextafterf(tie, 0), nextafterf(tie, 2 * tie)};
        memcpy(test->in + 4 * i, &values[i % 3], 4);
    }
    test->type = KERNEL_FP32;
    return cast_to(test, to);
}

bool properties_hold_at_size(KernelDevice *device)
{
    bool held = run_case((Case){.device = device, .count = 10 << 20}, cast, "a cast of several pieces");
    for (KernelFloat type = KERNEL_FP32; type <= KERNEL_BF16; type++)
        held &= run_case((Case){.device = device, .type = type, .count = 300000}, search_all,
                         "a search of two transfers");
    return held;
}

bool properties_hold_at_edges(KernelDevice *device)
{
    bool held = true;
    for (KernelFloat type = KERNEL_FP16; type <= KERNEL_BF16; type++) {
        Case test = {.device = device, .type = type, .count = 1 << 16};
        held &= run_case(test, widen_every_half, "every half to fp32");
        held &= run_case(test, swap_every_half, "every half to the other");
        test.count = 3 << 16;
        held &= run_case(test, cast_every_tie, "every tie");
    }
    for (uint64_t seed = 0; seed < 30; seed++) {
        Case test = {.device = device, .random = {seed}, .type = (KernelFloat)(seed % 3), .count = 1000};
        held &= run_case(test, quantize_tiny_rows, "tiny rows");
    }
    held &= run_case((Case){.device = device, .count = 600000}, transpose_large_matrix, "large matrix");
    held &= run_case((Case){.device = device, .count = 600000}, transpose_large_items, "large items");
    held &= run_case((Case){.device = device, .count = 5000}, add_product_of_highest_rank, "highest rank");
    return held;
}

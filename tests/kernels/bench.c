/* bench cpu|cuda[:N]: each kernel's input rate beside memcpy's, best of several interleaved passes over data
 * far larger than the caches.
 *
 * On the CPU the kernels get 1 MiB at a time, as from a mount, and processor time is counted. On a GPU they
 * get everything at once, from host memory to host memory, against the wall clock. */
#include "tests/kernels/sample.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DATA = 512 << 20, READ = 1 << 20, PASSES = 5, SHARDS = 4, RUN = 2048 };
enum { ROW = 4096, GROUP = 256 << 10, SMALL_GROUP = 128 };

typedef struct Entry Entry;

typedef struct {
    KernelDevice *device;
    const Entry *entry;
    uint8_t *out;
    const uint8_t *in;
    const uint8_t *twin; /* the same values, half the data away */
    size_t size;
} Call;

struct Entry {
    const char *name;
    bool (*run)(const Call *call);
    KernelFloat from;
    KernelFloat to;
    KernelScheme scheme;
    int bits;
    KernelCode code;
    KernelBlock block;
};

static bool copy(const Call *call)
{
    memcpy(call->out, call->in, call->size);
    return true;
}

static bool cast(const Call *call)
{
    KernelInput *in = KERNEL_PLAIN(call->in, call->size);
    return kernel_cast(call->device, call->out, call->entry->to, in, call->entry->from);
}

static bool merge(const Call *call)
{
    KernelPart parts[SHARDS];
    for (size_t i = 0; i < SHARDS; i++)
        parts[i] = (KernelPart){call->in + i * call->size / SHARDS, RUN, RUN};
    KernelInput in = {parts, SHARDS, 0, call->size};
    return kernel_cast(call->device, call->out, call->entry->to, &in, call->entry->from);
}

static bool mean(const Call *call)
{
    size_t half = call->size / 2;
    KernelInput inputs[] = {*KERNEL_PLAIN(call->in, half), *KERNEL_PLAIN(call->in + half, half)};
    return kernel_reduce(call->device, call->out, inputs, 2, call->entry->from, KERNEL_MEAN);
}

static bool transpose(const Call *call)
{
    KernelMatrix matrix = {512, 1024, kernel_float_size(call->entry->from)};
    return kernel_transpose(call->device, call->out, KERNEL_PLAIN(call->in, call->size), matrix);
}

/* Both passes: absmax of the values at `scanned`, and then the integers. */
static bool scan_and_quantize(const Call *call, const uint8_t *scanned)
{
    static float maxima[DATA / 2 / SMALL_GROUP];
    KernelQuant quant = {call->entry->scheme, call->entry->bits, call->entry->from};
    KernelGroups groups = {quant.scheme == KERNEL_GROUPWISE ? GROUP
                           : quant.scheme == KERNEL_PACKED  ? SMALL_GROUP
                                                            : ROW,
                           0};
    KernelInput *in = KERNEL_PLAIN(call->in, call->size);
    memset(maxima, 0,
           kernel_group_count(groups, call->size / kernel_float_size(quant.type)) * sizeof *maxima);
    return kernel_absmax(call->device, maxima, KERNEL_PLAIN(scanned, call->size), quant.type, groups) &&
           kernel_quantize(call->device, call->out, in, quant, groups, maxima);
}

static bool quantize(const Call *call)
{
    return scan_and_quantize(call, call->in);
}

/* As with a group so large that the second pass finds nothing in the caches. */
static bool quantize_cold(const Call *call)
{
    return scan_and_quantize(call, call->twin);
}

static bool dequantize(const Call *call)
{
    KernelGroups groups = {call->entry->code == KERNEL_E4M3 ? SMALL_GROUP : ROW, 0};
    return kernel_dequantize(call->device, call->out, call->entry->to, KERNEL_PLAIN(call->in, call->size),
                             call->entry->code, groups, (const float *)call->in);
}

static bool encode(const Call *call)
{
    return kernel_encode(call->device, call->out, call->entry->block, KERNEL_PLAIN(call->in, call->size),
                         call->entry->from);
}

static bool add_product(const Call *call)
{
    enum { RANK = 16 };
    static float factor[DATA / ROW * RANK];
    size_t width = ROW * kernel_float_size(call->entry->from);
    KernelProduct product = {call->size / width, ROW, RANK, factor, factor, ROW * sizeof(float), 2};
    return kernel_add_product(call->device, call->out, width, call->entry->to,
                              (KernelPart){call->in, width, width}, call->entry->from, product);
}

static const Entry entries[] = {
    {"memcpy", .run = copy},
    {"merge 4 shards", merge, KERNEL_FP16, .to = KERNEL_FP16},
    {"merge 4 shards, fp16 to bf16", merge, KERNEL_FP16, .to = KERNEL_BF16},
    {"fp32 to fp16", cast, KERNEL_FP32, .to = KERNEL_FP16},
    {"fp32 to bf16", cast, KERNEL_FP32, .to = KERNEL_BF16},
    {"fp16 to bf16", cast, KERNEL_FP16, .to = KERNEL_BF16},
    {"bf16 to fp16", cast, KERNEL_BF16, .to = KERNEL_FP16},
    {"fp16 to fp32", cast, KERNEL_FP16, .to = KERNEL_FP32},
    {"bf16 to fp32", cast, KERNEL_BF16, .to = KERNEL_FP32},
    {"int8 from fp32", quantize, KERNEL_FP32, .scheme = KERNEL_GROUPWISE, 8},
    {"int8 from fp16", quantize, KERNEL_FP16, .scheme = KERNEL_GROUPWISE, 8},
    {"int8 from bf16", quantize, KERNEL_BF16, .scheme = KERNEL_GROUPWISE, 8},
    {"int8 from fp16, huge groups", quantize_cold, KERNEL_FP16, .scheme = KERNEL_GROUPWISE, 8},
    {"row8 from fp16", quantize, KERNEL_FP16, .scheme = KERNEL_ROWWISE, 8},
    {"row4 from fp16", quantize, KERNEL_FP16, .scheme = KERNEL_ROWWISE, 4},
    {"fp8 from bf16", quantize, KERNEL_BF16, .scheme = KERNEL_FP8, 8},
    {"w4a16 from bf16", quantize, KERNEL_BF16, .scheme = KERNEL_PACKED, 4},
    {"q8_0 from bf16", encode, KERNEL_BF16, .block = KERNEL_Q8_0},
    {"q4_0 from bf16", encode, KERNEL_BF16, .block = KERNEL_Q4_0},
    {"q4_k from bf16", encode, KERNEL_BF16, .block = KERNEL_Q4_K},
    {"q6_k from bf16", encode, KERNEL_BF16, .block = KERNEL_Q6_K},
    {"row8 to fp16", dequantize, .to = KERNEL_FP16, .code = KERNEL_INT8},
    {"fp8_block to bf16", dequantize, .to = KERNEL_BF16, .code = KERNEL_E4M3},
    {"mean of 2, fp16", mean, .from = KERNEL_FP16},
    {"transpose fp16", transpose, .from = KERNEL_FP16},
    {"LoRA of rank 16 into bf16", add_product, KERNEL_BF16, .to = KERNEL_BF16},
};

enum { ENTRIES = sizeof entries / sizeof *entries };

static double seconds_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* In GB/s; zero if the kernel failed. `whole` has room for twice the input. */
static double rate_of(Call whole, bool on_cpu)
{
    const Entry *entry = whole.entry;
    bool widens = entry->run == dequantize || (entry->run == cast && entry->to == KERNEL_FP32);
    clockid_t clock = on_cpu ? CLOCK_PROCESS_CPUTIME_ID : CLOCK_MONOTONIC;
    size_t step = on_cpu ? READ : DATA;
    size_t size = on_cpu && entry->run == encode && kernel_block_is_searched(entry->block) ? DATA / 16 : DATA;
    double start = seconds_on(clock);
    for (size_t at = 0; at < size; at += step) {
        Call call = {whole.device, entry, whole.out + (widens ? 2 * at : at), whole.in + at, whole.in, step};
        if (on_cpu)
            call.twin += (at + DATA / 2) % DATA;
        if (!entry->run(&call))
            return 0;
    }
    return (double)size / (seconds_on(clock) - start) / 1e9;
}

/* Values that are ordinary weights whichever type they are read as. */
static uint8_t *make_input(void)
{
    uint16_t *halves = sample_allocate(DATA);
    Random random = {1};
    for (size_t i = 0; i < DATA / 2; i++)
        halves[i] =
            i < READ ? (uint16_t)(0x3000 | (random_below(&random, 1 << 16) & 0x8fff)) : halves[i - READ];
    return (uint8_t *)halves;
}

int main(int argc, char **argv)
{
    KernelDevice *device = argc == 2 ? kernel_device_open(argv[1], NULL, NULL) : NULL;
    if (!device) {
        fprintf(stderr, "usage: %s cpu|cuda[:N]\n", argv[0]);
        return 2;
    }
    bool on_cpu = strcmp(kernel_device_name(device), "cpu") == 0;
    uint8_t *in = make_input();
    uint8_t *out = memset(sample_allocate(2 * (size_t)DATA), 1, 2 * (size_t)DATA);
    double best[ENTRIES] = {0};
    bool ran = true;
    for (size_t i = 0; ran && i < (size_t)PASSES * ENTRIES; i++) {
        double rate = rate_of((Call){device, &entries[i % ENTRIES], out, in, in, DATA}, on_cpu);
        best[i % ENTRIES] = rate > best[i % ENTRIES] ? rate : best[i % ENTRIES];
        ran = rate > 0;
    }
    if (ran)
        printf("%-34s %6s %10s\n", kernel_device_name(device), "GB/s", "of memcpy");
    else
        fprintf(stderr, "%s\n", kernel_device_error(device));
    for (size_t i = 0; ran && i < ENTRIES; i++)
        printf("%-34s %6.2f %10.2f\n", entries[i].name, best[i], best[i] / best[0]);
    free(in);
    free(out);
    kernel_device_close(device);
    return ran ? EXIT_SUCCESS : EXIT_FAILURE;
}

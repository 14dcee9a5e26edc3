/* bench_gpu ORDINAL [ELEMENTS]: each kernel alone, on data that is already on the GPU and far larger than its
 * caches. A rate counts the bytes read and written, and is set beside that of a device-to-device copy. */
#include "kernels/cuda/grid.h"
#include "tests/kernels/sample.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ELEMENTS = 128 << 20, LAUNCHES = 10, PASSES = 3, ROW = 4096, RANK = 16, SAMPLE = 16 << 10 };

typedef struct {
    const char *name;
    Formula formula; /* a gather stands for the copy */
    uint32_t group;
} Entry;

#define CAST(source, source_bits, target, target_bits) \
    {OP_CAST, source_bits, target_bits, KERNEL_##source, .to = KERNEL_##target}, 1
#define QUANTIZE(scheme, bits)                                                              \
    {                                                                                       \
        OP_QUANTIZE, 16, bits, KERNEL_BF16, .quant = { KERNEL_##scheme, bits, KERNEL_BF16 } \
    }
#define DEQUANTIZE(source, bits)                                            \
    {                                                                       \
        OP_DEQUANTIZE, bits, 16, .to = KERNEL_BF16, .code = KERNEL_##source \
    }
#define ENCODE(operation, format) {operation, 16, 0, KERNEL_BF16, .block = KERNEL_##format}, 1

static const Entry entries[] = {
    {"device-to-device copy", {OP_GATHER, 32, .out_bits = 32}, 1},
    {"fp32 to bf16", CAST(FP32, 32, BF16, 16)},
    {"fp32 to fp16", CAST(FP32, 32, FP16, 16)},
    {"bf16 to fp16", CAST(BF16, 16, FP16, 16)},
    {"fp16 to fp32", CAST(FP16, 16, FP32, 32)},
    {"mean of 2, bf16", {OP_REDUCE, 16, 16, KERNEL_BF16, KERNEL_BF16, .divisor = 2}, 1},
    {"int8", QUANTIZE(GROUPWISE, 8), 256 << 10},
    {"row8", QUANTIZE(ROWWISE, 8), ROW},
    {"row4", QUANTIZE(ROWWISE, 4), ROW},
    {"fp8", QUANTIZE(FP8, 8), ROW},
    {"fp8_block", QUANTIZE(FP8_BLOCK, 8), 128},
    {"w8a16", QUANTIZE(PACKED, 8), 128},
    {"w4a16", QUANTIZE(PACKED, 4), 128},
    {"row8 to bf16", DEQUANTIZE(INT8, 8), ROW},
    {"row4 to bf16", DEQUANTIZE(INT4, 4), ROW},
    {"fp8_block to bf16", DEQUANTIZE(E4M3, 8), 128},
    {"w8a16 to bf16", DEQUANTIZE(UINT8, 8), 128},
    {"w4a16 to bf16", DEQUANTIZE(UINT4, 4), 128},
    {"MXFP4 to bf16", DEQUANTIZE(E2M1, 4), 32},
    {"q8_0", ENCODE(OP_ENCODE, Q8_0)},
    {"q4_0", ENCODE(OP_ENCODE, Q4_0)},
    {"q5_0", ENCODE(OP_ENCODE, Q5_0)},
    {"q5_1", ENCODE(OP_ENCODE, Q5_1)},
    {"q4_k (bound by arithmetic)", ENCODE(OP_SEARCH, Q4_K)},
    {"q5_k (bound by arithmetic)", ENCODE(OP_SEARCH, Q5_K)},
    {"q6_k (bound by arithmetic)", ENCODE(OP_SEARCH, Q6_K)},
    {"LoRA of rank 16 into bf16", {OP_ADD_PRODUCT, 16, 16, KERNEL_BF16, .to = KERNEL_BF16}, ROW},
};

static void require(cudaError_t status)
{
    if (!status)
        return;
    fprintf(stderr, "%s\n", cudaGetErrorString(status));
    exit(EXIT_FAILURE);
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* With values that are ordinary weights and scales whichever type they are read as. */
static void fill(uint8_t *memory, size_t size, cudaStream_t stream)
{
    uint16_t *halves;
    require(cudaMallocHost((void **)&halves, SAMPLE));
    Random random = {1};
    for (size_t i = 0; i < SAMPLE / sizeof *halves; i++)
        halves[i] = (uint16_t)(0x3c00 | (random_below(&random, 1 << 16) & 0x81ff));
    require(cudaMemcpyAsync(memory, halves, SAMPLE, cudaMemcpyHostToDevice, stream));
    for (size_t done = SAMPLE; done < size; done *= 2) {
        require(cudaMemcpyAsync(memory + done, memory, size_min(done, size - done), cudaMemcpyDeviceToDevice,
                                stream));
        require(cudaStreamSynchronize(stream));
    }
    require(cudaFreeHost(halves));
}

/* In GB/s. */
static double rate_of(const Entry *entry, Grid grid, cudaStream_t stream)
{
    grid.formula = entry->formula;
    grid.group = divisor_of(entry->group);
    grid.replica_count = grid.formula.operation == OP_REDUCE ? 2 : 1;
    size_t in_bytes = (size_t)grid.elements * grid.formula.in_bits / 8 * grid.replica_count;
    double fastest = 0;
    for (int pass = 0; pass < PASSES; pass++) {
        double start = seconds_now();
        for (int i = 0; i < LAUNCHES; i++)
            require(grid.formula.operation == OP_GATHER
                        ? cudaMemcpyAsync(grid.out, grid.in, in_bytes, cudaMemcpyDeviceToDevice, stream)
                        : grid_launch(grid, stream));
        require(cudaStreamSynchronize(stream));
        double seconds = (seconds_now() - start) / LAUNCHES;
        fastest = pass == 0 || seconds < fastest ? seconds : fastest;
    }
    return (double)(in_bytes + output_bytes(&grid.formula, grid.elements)) / fastest / 1e9;
}

int main(int argc, char **argv)
{
    size_t elements = argc == 3 ? strtoul(argv[2], NULL, 10) : ELEMENTS;
    if (argc < 2 || argc > 3 || !elements || elements > ELEMENTS || elements % SAMPLE) {
        fprintf(stderr, "usage: %s ORDINAL [ELEMENTS, a multiple of %d]\n", argv[0], SAMPLE);
        return 2;
    }
    /* The weights, then the scales or factors, then the output. */
    size_t data = elements * sizeof(float);
    size_t factors = elements + (size_t)RANK * ROW * sizeof(float);
    uint8_t *memory;
    cudaStream_t stream;
    require(cudaSetDevice((int)strtol(argv[1], NULL, 10)));
    require(cudaMalloc((void **)&memory, 2 * data + factors));
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    fill(memory, data + factors, stream);
    Grid grid = {.in = memory,
                 .out = memory + data + factors,
                 .elements = (uint32_t)elements,
                 .replica_stride = (uint32_t)data / 2,
                 .factors_offset = (uint32_t)data,
                 .left_offset = (uint32_t)data,
                 .right_offset = (uint32_t)data,
                 .rank = RANK,
                 .scale = 2};

    printf("%-34s %8s %8s\n", "on the GPU alone", "GB/s", "of copy");
    double copy = 0;
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++) {
        double rate = rate_of(&entries[i], grid, stream);
        copy = i == 0 ? rate : copy;
        printf("%-34s %8.1f %7.0f%%\n", entries[i].name, rate, 100 * rate / copy);
    }
    require(cudaStreamDestroy(stream));
    require(cudaFree(memory));
    return EXIT_SUCCESS;
}

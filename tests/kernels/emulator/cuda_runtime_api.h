/* As much of CUDA as kernels/cuda/ uses, for a C compiler and a CPU. */
#pragma once

#include <stddef.h>

#define __global__

typedef enum {
    cudaSuccess,
    cudaErrorMemoryAllocation,
    cudaErrorInvalidDevice,
    cudaErrorLaunchFailure,
} cudaError_t;

enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum { cudaStreamNonBlocking = 1 };

struct cudaFuncAttributes {
    int unused;
};

typedef struct Stream *cudaStream_t;

typedef struct {
    unsigned x, y, z;
} dim3;

/* A misaligned vector faults on a GPU; here the sanitizer reports it. */
typedef struct {
    _Alignas(16) unsigned x;
    unsigned y, z, w;
} uint4;

extern _Thread_local dim3 blockIdx, blockDim, threadIdx;

unsigned atomicMax(unsigned *address, unsigned value);

const char *cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaDeviceReset(void);
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel);
cudaError_t cudaMalloc(void **memory, size_t size);
cudaError_t cudaFree(void *memory);
cudaError_t cudaMallocHost(void **memory, size_t size);
cudaError_t cudaFreeHost(void *memory);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream);
cudaError_t cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void **arguments, size_t shared,
                             cudaStream_t stream);

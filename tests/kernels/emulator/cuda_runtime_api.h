/* As much of CUDA as kernels/cuda/ uses, for a C compiler and a CPU. */
#pragma once

#include <stddef.h>

/* A kernel is called once for each block, and a step runs its threads in turn: backwards, so that one which
 * relies on an earlier thread of the same step fails. */
#define __global__
#define __launch_bounds__(threads)
#define __shared__
#define DEVICE static inline
#define STEP(call)                                     \
    for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;) \
    call

typedef enum {
    cudaSuccess,
    cudaErrorMemoryAllocation,
    cudaErrorInvalidDevice,
    cudaErrorLaunchFailure,
} cudaError_t;

enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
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
cudaError_t cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void **arguments, size_t shared,
                             cudaStream_t stream);

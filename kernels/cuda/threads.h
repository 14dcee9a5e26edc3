/* What the kernels share. A block of threads takes one tile through some steps, which hand their results on
 * in shared memory. So global memory is touched only in vectors of 16 bytes, with neighbouring threads at
 * neighbouring vectors, whatever the sizes of the elements. The kernels are also valid C, which is how the
 * tests run them on a CPU. */
#pragma once

#include "kernels/cuda/grid.h"
#include "kernels/element.h"

#ifdef __CUDACC__
#define DEVICE static __device__ __forceinline__

/* Every thread of the block makes the call, and waits for the others. */
#define STEP(call)       \
    do {                 \
        call;            \
        __syncthreads(); \
    } while (0)
#endif

/* Copies at most `most` vectors, a constant, so that all of a thread's loads are under way at once. */
DEVICE void copy_vectors(uint4 *to, const uint4 *from, uint32_t count, uint32_t most, uint32_t threads)
{
    UNROLL
    for (uint32_t first = 0; first < most; first += threads) {
        if (first + threadIdx.x < count)
            to[first + threadIdx.x] = from[first + threadIdx.x];
    }
}

/* Returns how many floats the vector holds. */
DEVICE uint32_t vector_values(float *values, uint4 vector, KernelFloat type)
{
    uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
    uint32_t count = type == KERNEL_FP32 ? 4 : 8;
    UNROLL
    for (uint32_t i = 0; i < count; i++)
        values[i] = element_value(type == KERNEL_FP32 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xffff, type);
    return count;
}

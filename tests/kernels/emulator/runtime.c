/* Stricter than a GPU where it can be: a stream does nothing until it is waited for, fresh memory is garbage,
 * copies must run between pinned and device memory, and a grid's threads run backwards. */
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/grid.h"
#include "tests/kernels/emulator/emulator.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { QUEUE_LENGTH = 16 };

/* A launch if it has a kernel, else a copy. */
typedef struct {
    void *to;
    const void *from;
    size_t size;
    void (*kernel)(Grid);
    Grid grid;
    dim3 blocks;
    dim3 threads;
} Command;

struct Stream {
    Command queue[QUEUE_LENGTH];
    size_t length;
};

Emulator emulator;
_Thread_local dim3 blockIdx, blockDim, threadIdx;

static _Thread_local size_t busy_streams;
static _Thread_local bool device_is_set;
static void *device_memory;
static void *pinned_memory;

static bool call_fails(void)
{
    return ++emulator.calls == emulator.failing_call;
}

static bool lies_in(const void *address, size_t size, const void *memory, size_t memory_size)
{
    return (uintptr_t)address >= (uintptr_t)memory &&
           (uintptr_t)address + size <= (uintptr_t)memory + memory_size;
}

static bool is_device(const void *address, size_t size)
{
    return lies_in(address, size, device_memory, emulator.device_bytes);
}

static bool is_pinned(const void *address, size_t size)
{
    return lies_in(address, size, pinned_memory, emulator.pinned_bytes);
}

bool gpu_has_driver(const char **reason)
{
    if (emulator.lacks_driver)
        *reason = "no CUDA driver is installed";
    return !emulator.lacks_driver;
}

const char *cudaGetErrorString(cudaError_t error)
{
    static const char *const strings[] = {"no error", "out of memory", "invalid device ordinal",
                                          "unspecified launch failure"};
    return strings[error];
}

cudaError_t cudaSetDevice(int ordinal)
{
    if (ordinal != 0)
        return cudaErrorInvalidDevice;
    emulator.has_context = device_is_set = true;
    return cudaSuccess;
}

cudaError_t cudaDeviceReset(void)
{
    emulator.has_context = false;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel)
{
    assert(attributes && kernel);
    return call_fails() ? cudaErrorMemoryAllocation : cudaSuccess;
}

static cudaError_t allocate(void **memory, size_t size, void **only, atomic_size_t *gauge)
{
    assert(*gauge == 0);
    if (call_fails() || posix_memalign(only, 256, size) != 0)
        return cudaErrorMemoryAllocation;
    *memory = memset(*only, 0x7b, size);
    *gauge = size;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t size)
{
    return allocate(memory, size, &device_memory, &emulator.device_bytes);
}

cudaError_t cudaMallocHost(void **memory, size_t size)
{
    return allocate(memory, size, &pinned_memory, &emulator.pinned_bytes);
}

cudaError_t cudaFree(void *memory)
{
    assert(memory == device_memory);
    free(memory);
    emulator.device_bytes = 0;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory)
{
    assert(memory == pinned_memory);
    free(memory);
    emulator.pinned_bytes = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    assert(flags == cudaStreamNonBlocking);
    *stream = call_fails() ? NULL : calloc(1, sizeof **stream);
    emulator.streams += *stream != NULL;
    return *stream ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    assert(stream->length == 0);
    free(stream);
    emulator.streams--;
    return cudaSuccess;
}

static cudaError_t enqueue(cudaStream_t stream, Command command)
{
    assert(device_is_set && stream->length < QUEUE_LENGTH);
    if (call_fails())
        return cudaErrorLaunchFailure;
    if (stream->length == 0 && ++busy_streams > 1)
        emulator.overlapped = true;
    stream->queue[stream->length++] = command;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    assert(kind == cudaMemcpyHostToDevice ? is_pinned(from, size) : is_device(from, size));
    assert(kind == cudaMemcpyDeviceToHost ? is_pinned(to, size) : is_device(to, size));
    emulator.bytes_sent += kind == cudaMemcpyHostToDevice ? size : 0;
    return enqueue(stream, (Command){.to = to, .from = from, .size = size});
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void **arguments, size_t shared,
                             cudaStream_t stream)
{
    Command launch = {.kernel = (void (*)(Grid))kernel, .blocks = blocks, .threads = threads};
    launch.grid = *(const Grid *)arguments[0];
    assert(blocks.x > 0 && threads.x > 0 && threads.x <= 1024 && shared == 0);
    assert(blocks.y * blocks.z * threads.y * threads.z == 1);
    assert(is_device(launch.grid.in, 1) && is_device(launch.grid.out, 1));
    emulator.launches++;
    return enqueue(stream, launch);
}

static void run_command(const Command *command)
{
    if (command->kernel) {
        blockDim = command->threads;
        for (blockIdx.x = command->blocks.x; blockIdx.x-- > 0;)
            command->kernel(command->grid);
    } else {
        memcpy(command->to, command->from, command->size);
    }
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    bool fails = call_fails();
    for (size_t i = 0; i < stream->length && !fails; i++)
        run_command(&stream->queue[i]);
    busy_streams -= stream->length > 0;
    stream->length = 0;
    return fails ? cudaErrorLaunchFailure : cudaSuccess;
}

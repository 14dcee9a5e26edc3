/* A host thread takes a lane, and runs its transfers through the lane's two slots in turn: while one slot's
 * stream copies in, computes and copies out, the thread empties and refills the other. */
#include "kernels/cuda/gpu.h"

#include "kernels/cuda/transfer.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
    LANES = 4,
    LANE_SLOTS = 2,
    SLOT_BYTES = TRANSFER_OUT_BYTES + TRANSFER_IN_BYTES,
    MEMORY_BYTES = LANES * LANE_SLOTS * SLOT_BYTES, /* on the GPU, and as much again pinned */
    PIECE_TRANSFERS = 8,                            /* what one thread takes of a large job at a time */
};

_Static_assert(SLOT_BYTES % GRID_VECTOR == 0, "each slot must be aligned for vectors");

/* Both buffers hold the output and then the input. */
typedef struct {
    cudaStream_t stream;
    uint8_t *host;
    uint8_t *device;
    Transfer transfer;
    bool in_flight;
} Slot;

typedef struct Lane {
    struct Lane *next;
    Slot slots[LANE_SLOTS];
} Lane;

struct Gpu {
    int ordinal;
    void *host_memory;
    void *device_memory;
    Lane lanes[LANES];
    pthread_mutex_t lock;
    pthread_cond_t has_idle;
    Lane *idle;
};

typedef struct {
    Gpu *gpu;
    Transfers transfers;
    _Atomic cudaError_t status;
} Work;

const bool gpu_is_built = true;

/* All Gpus on one card share its primary context, so none may reset it while another is open. */
static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;
static size_t open_count;

static cudaError_t allocate(Gpu *gpu)
{
    cudaError_t status = cudaSetDevice(gpu->ordinal);
    if (!status)
        status = grid_load();
    if (!status)
        status = cudaMalloc(&gpu->device_memory, MEMORY_BYTES);
    if (!status)
        status = cudaMallocHost(&gpu->host_memory, MEMORY_BYTES);
    for (size_t i = 0; i < (size_t)LANES * LANE_SLOTS && !status; i++) {
        Slot *slot = &gpu->lanes[i / LANE_SLOTS].slots[i % LANE_SLOTS];
        slot->host = (uint8_t *)gpu->host_memory + i * SLOT_BYTES;
        slot->device = (uint8_t *)gpu->device_memory + i * SLOT_BYTES;
        status = cudaStreamCreateWithFlags(&slot->stream, cudaStreamNonBlocking);
    }
    return status;
}

static void release(Gpu *gpu)
{
    for (size_t i = 0; i < (size_t)LANES * LANE_SLOTS; i++) {
        cudaStream_t stream = gpu->lanes[i / LANE_SLOTS].slots[i % LANE_SLOTS].stream;
        if (stream)
            cudaStreamDestroy(stream);
    }
    if (gpu->host_memory)
        cudaFreeHost(gpu->host_memory);
    if (gpu->device_memory)
        cudaFree(gpu->device_memory);
}

static Lane *take_lane(Gpu *gpu)
{
    pthread_mutex_lock(&gpu->lock);
    while (!gpu->idle)
        pthread_cond_wait(&gpu->has_idle, &gpu->lock);
    Lane *lane = gpu->idle;
    gpu->idle = lane->next;
    pthread_mutex_unlock(&gpu->lock);
    return lane;
}

static void give_lane(Gpu *gpu, Lane *lane)
{
    pthread_mutex_lock(&gpu->lock);
    lane->next = gpu->idle;
    gpu->idle = lane;
    pthread_cond_signal(&gpu->has_idle);
    pthread_mutex_unlock(&gpu->lock);
}

Gpu *gpu_open(int ordinal, const char **reason)
{
    if (!gpu_has_driver(reason))
        return NULL;
    Gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        *reason = "the host is out of memory";
        return NULL;
    }
    gpu->ordinal = ordinal;
    pthread_mutex_init(&gpu->lock, NULL);
    pthread_cond_init(&gpu->has_idle, NULL);
    for (size_t i = 0; i < LANES; i++)
        give_lane(gpu, &gpu->lanes[i]);

    pthread_mutex_lock(&open_lock);
    open_count++;
    cudaError_t status = allocate(gpu);
    pthread_mutex_unlock(&open_lock);
    if (!status)
        return gpu;
    *reason = cudaGetErrorString(status);
    gpu_close(gpu);
    return NULL;
}

void gpu_close(Gpu *gpu)
{
    if (!gpu)
        return;
    pthread_mutex_lock(&open_lock);
    bool is_current = cudaSetDevice(gpu->ordinal) == cudaSuccess;
    release(gpu);
    if (--open_count == 0 && is_current)
        cudaDeviceReset();
    pthread_mutex_unlock(&open_lock);
    pthread_cond_destroy(&gpu->has_idle);
    pthread_mutex_destroy(&gpu->lock);
    free(gpu);
}

static cudaError_t slot_start(Slot *slot, const Transfers *transfers, size_t index)
{
    uint8_t *host_in = slot->host + TRANSFER_OUT_BYTES;
    uint8_t *device_in = slot->device + TRANSFER_OUT_BYTES;
    Transfer *transfer = &slot->transfer;
    *transfer = transfer_stage(transfers, index, host_in);
    transfer->grid.in = device_in;
    transfer->grid.out = slot->device;
    slot->in_flight = true;

    cudaStream_t stream = slot->stream;
    cudaError_t status =
        cudaMemcpyAsync(device_in, host_in, transfer->in_bytes, cudaMemcpyHostToDevice, stream);
    if (!status)
        status = grid_launch(transfer->grid, stream);
    if (!status)
        status =
            cudaMemcpyAsync(slot->host, slot->device, transfer->out_bytes, cudaMemcpyDeviceToHost, stream);
    return status;
}

/* Waits even after a failure, since the next user must find the slot at rest. Returns the first failure. */
static cudaError_t slot_finish(Slot *slot, const Job *job, cudaError_t status)
{
    if (!slot->in_flight)
        return status;
    slot->in_flight = false;
    cudaError_t waited = cudaStreamSynchronize(slot->stream);
    if (!status && !waited)
        transfer_deliver(&slot->transfer, job, slot->host);
    return status ? status : waited;
}

static void run_piece(void *context, size_t piece)
{
    Work *work = context;
    if (work->status)
        return;
    const Job *job = work->transfers.job;
    size_t end = size_min((piece + 1) * PIECE_TRANSFERS, work->transfers.count);
    Lane *lane = take_lane(work->gpu);
    cudaError_t status = cudaSetDevice(work->gpu->ordinal);
    for (size_t index = piece * PIECE_TRANSFERS; index < end + LANE_SLOTS; index++) {
        Slot *slot = &lane->slots[index % LANE_SLOTS];
        status = slot_finish(slot, job, status);
        if (!status && index < end)
            status = slot_start(slot, &work->transfers, index);
    }
    give_lane(work->gpu, lane);
    if (status)
        work->status = status;
}

bool gpu_run(Gpu *gpu, const Job *job, const char **reason)
{
    Work work = {.gpu = gpu, .transfers = transfers_plan(job)};
    kernel_parallel_for(divide_up(work.transfers.count, PIECE_TRANSFERS), run_piece, &work);
    if (work.status)
        *reason = cudaGetErrorString(work.status);
    return !work.status;
}

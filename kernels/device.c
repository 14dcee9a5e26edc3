#include "kernels/device.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cuda/gpu.h"
#include "kernels/race.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#define CPU_BACK_ENDS "scalar avx2"
#elif defined(__aarch64__)
#define CPU_BACK_ENDS "scalar neon"
#else
#define CPU_BACK_ENDS "scalar"
#endif

enum {
    REASON_SIZE = 160,
    RACE_BYTES = 256 << 10, /* a smaller job is over before a round trip to the GPU is */
};

typedef enum { MODE_CPU, MODE_AUTO, MODE_CUDA } Mode;

struct KernelDevice {
    _Atomic Mode mode; /* auto becomes cpu when the GPU lets it down */
    int ordinal;
    char gpu_name[16];
    const Loops *loops;
    double patience;
    KernelNotice *notice;
    void *notice_context;

    pthread_mutex_t lock; /* of all below */
    bool driver_seen;
    _Atomic(Gpu *) gpu; /* may be tested without the lock */
    size_t gpu_jobs;    /* running now */
    Race races[OP_COUNT];
    char error[REASON_SIZE + 64]; /* written once */
};

static bool parse_name(const char *name, Mode *mode, int *ordinal)
{
    static const char *const names[] = {[MODE_CPU] = "cpu", [MODE_AUTO] = "auto", [MODE_CUDA] = "cuda"};
    for (*mode = MODE_CPU; *mode <= MODE_CUDA; ++*mode) {
        if (strcmp(name, names[*mode]) == 0)
            return true;
    }
    if (strncmp(name, "cuda:", strlen("cuda:")) != 0)
        return false;
    const char *number = name + strlen("cuda:");
    size_t digits = strspn(number, "0123456789");
    *mode = MODE_CUDA;
    *ordinal = (int)strtol(number, NULL, 10);
    return digits >= 1 && digits <= 4 && number[digits] == '\0';
}

KernelDevice *kernel_device_open(const char *name, KernelNotice *notice, void *context)
{
    Mode mode;
    int ordinal = 0;
    if (!parse_name(name, &mode, &ordinal)) {
        errno = EINVAL;
        return NULL;
    }
    KernelDevice *device = calloc(1, sizeof *device);
    if (!device)
        return NULL;
    device->mode = mode == MODE_AUTO && !gpu_is_built ? MODE_CPU : mode;
    device->ordinal = ordinal;
    (void)snprintf(device->gpu_name, sizeof device->gpu_name, "cuda:%d", ordinal);
    device->loops = loops_best();
    device->patience = 2.0;
    device->notice = notice;
    device->notice_context = context;
    pthread_mutex_init(&device->lock, NULL);
    return device;
}

void kernel_device_close(KernelDevice *device)
{
    if (!device)
        return;
    gpu_close(device->gpu);
    pthread_mutex_destroy(&device->lock);
    free(device);
}

void device_set_loops(KernelDevice *device, const Loops *loops)
{
    device->loops = loops;
}

void device_set_patience(KernelDevice *device, double seconds)
{
    device->patience = seconds;
}

bool kernel_device_wants_large_jobs(KernelDevice *device)
{
    return device->mode == MODE_CUDA || device->gpu;
}

const char *kernel_back_ends(void)
{
    return gpu_is_built ? CPU_BACK_ENDS " cuda" : CPU_BACK_ENDS;
}

const char *kernel_device_error(KernelDevice *device)
{
    return device->error;
}

/* With the lock held. */
static bool wants_gpu(const KernelDevice *device)
{
    if (device->mode != MODE_AUTO)
        return device->mode == MODE_CUDA;
    for (int operation = 0; operation < OP_COUNT; operation++) {
        if (race_wants_gpu(&device->races[operation]))
            return true;
    }
    return false;
}

/* With the lock held. */
static void close_unwanted_gpu(KernelDevice *device)
{
    if (device->gpu_jobs == 0 && !wants_gpu(device)) {
        gpu_close(device->gpu);
        device->gpu = NULL;
    }
}

const char *kernel_device_name(KernelDevice *device)
{
    pthread_mutex_lock(&device->lock);
    bool on_gpu = device->mode == MODE_CUDA || (device->gpu && wants_gpu(device));
    pthread_mutex_unlock(&device->lock);
    return on_gpu ? device->gpu_name : "cpu";
}

static void note_failure(KernelDevice *device, const char *reason)
{
    pthread_mutex_lock(&device->lock);
    bool falls_back = device->mode == MODE_AUTO;
    if (!device->error[0]) {
        const char *way_out = falls_back ? "going on with the CPU" : "use device=cpu or device=auto";
        (void)snprintf(device->error, sizeof device->error, "cannot use %s: %s; %s", device->gpu_name, reason,
                       way_out);
    }
    if (falls_back)
        device->mode = MODE_CPU;
    close_unwanted_gpu(device);
    pthread_mutex_unlock(&device->lock);
    if (falls_back && device->notice)
        device->notice(device->notice_context, device->error);
}

/* Writes why the GPU does not open, or an empty string, with its terminator. */
static _Noreturn void probe_in_child(int ordinal, int report)
{
    const char *reason = "";
    gpu_close(gpu_open(ordinal, &reason));
    _exit(write(report, reason, strlen(reason) + 1) < 0);
}

bool kernel_device_probe(KernelDevice *device)
{
    if (device->mode != MODE_CUDA)
        return true;
    char reason[REASON_SIZE] = "the test of the GPU did not finish";
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) == 0) {
        pid_t child = fork();
        if (child == 0)
            probe_in_child(device->ordinal, ends[1]);
        close(ends[1]);
        (void)TEMP_FAILURE_RETRY(read(ends[0], reason, sizeof reason - 1));
        close(ends[0]);
        if (child > 0)
            (void)TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
    }
    if (reason[0])
        note_failure(device, reason);
    return !reason[0];
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* The GPU if the job belongs there, counted as in use. Sets `reason` if it should be had but cannot. */
static Gpu *borrow_gpu(KernelDevice *device, const Race *race, const char **reason)
{
    Gpu *gpu = NULL;
    pthread_mutex_lock(&device->lock);
    if (device->mode == MODE_AUTO && !device->driver_seen)
        device->driver_seen = gpu_has_driver(reason);
    if (device->mode == MODE_CUDA || (device->mode == MODE_AUTO && race_wants_gpu(race))) {
        if (!device->gpu)
            device->gpu = gpu_open(device->ordinal, reason);
        gpu = device->gpu;
        device->gpu_jobs += gpu != NULL;
    }
    pthread_mutex_unlock(&device->lock);
    return gpu;
}

static bool try_gpu(KernelDevice *device, const Job *job, Race *race)
{
    const char *reason = NULL;
    bool done = false;
    Gpu *gpu = borrow_gpu(device, race, &reason);
    if (gpu) {
        double start = seconds_now();
        done = gpu_run(gpu, job, &reason);
        double seconds = seconds_now() - start;
        pthread_mutex_lock(&device->lock);
        race_record_gpu(race, job_input_bytes(job), seconds);
        device->gpu_jobs--;
        close_unwanted_gpu(device);
        pthread_mutex_unlock(&device->lock);
    }
    if (reason)
        note_failure(device, reason);
    return done;
}

static void run_racing(KernelDevice *device, const Job *job, Race *race)
{
    if (try_gpu(device, job, race))
        return;
    double start = seconds_now();
    cpu_run(device->loops, job);
    double seconds = seconds_now() - start;
    pthread_mutex_lock(&device->lock);
    race_record_cpu(race, job_input_bytes(job), seconds, device->patience);
    pthread_mutex_unlock(&device->lock);
}

bool device_run(KernelDevice *device, const Job *job)
{
    if (job->inputs->length == 0)
        return true;
    Operation operation = job->formula.operation;
    Race *race = &device->races[operation];
    /* Staging data for the GPU is itself a copy, so an operation that costs no more than a copy cannot gain.
     * This also keeps the weights from crossing the bus once for their absmax and again for their codes. */
    bool computes = operation != OP_GATHER && operation != OP_TRANSPOSE && operation != OP_ABSMAX;
    if (device->mode == MODE_CUDA && computes)
        return try_gpu(device, job, race);
    if (device->mode == MODE_AUTO && computes && job_input_bytes(job) >= RACE_BYTES)
        run_racing(device, job, race);
    else
        cpu_run(device->loops, job);
    return true;
}

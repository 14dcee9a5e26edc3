/* Choosing a device, and living with a GPU that is absent, full, slow or failing. The GPU is emulated. */
#include "kernels/device.h"
#include "kernels/race.h"
#include "tests/kernels/emulator/emulator.h"
#include "tests/kernels/properties.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

enum {
    READ = 300 << 10,
    LARGE = 3 << 20
}; /* in elements: two transfers of fp32, and more than a lane has slots */

static float weights[LARGE];
static uint16_t halves[LARGE];
static size_t notices;
static char last_notice[256];

static void count_notice(void *context, const char *message)
{
    assert_ptr_equal(context, &notices);
    notices++;
    snprintf(last_notice, sizeof last_notice, "%s", message);
}

static KernelDevice *open_fresh(const char *name)
{
    memset(&emulator, 0, sizeof emulator);
    notices = 0;
    KernelDevice *device = kernel_device_open(name, count_notice, &notices);
    assert_non_null(device);
    return device;
}

static void assert_gpu_is_free(void)
{
    assert_false(emulator.has_context);
    assert_int_equal(emulator.device_bytes + emulator.pinned_bytes + emulator.streams, 0);
}

/* Whether the cast ran. If it did, it must be right. */
static bool cast(KernelDevice *device, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        weights[i] = (float)(128 + i % 127);
        halves[i] = 0;
    }
    if (!kernel_cast(device, halves, KERNEL_BF16, KERNEL_PLAIN(weights, count * 4), KERNEL_FP32))
        return false;
    size_t wrong = 0;
    for (size_t i = 0; i < count; i++)
        wrong += halves[i] != 0x4300 + i % 127;
    assert_int_equal(wrong, 0);
    return true;
}

static void refuses_other_names(void **state)
{
    (void)state;
    const char *names[] = {"",      "gpu",     "cuda:",           "cuda:-1", "cuda:1x",
                           "cuda0", "cuda: 1", "cuda:4294967296", "cpu:0"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        errno = 0;
        assert_null(kernel_device_open(names[i], NULL, NULL));
        assert_int_equal(errno, EINVAL);
    }
}

static void has_no_context_before_the_first_kernel(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("cuda");
    assert_true(kernel_device_probe(device));
    assert_string_equal(kernel_device_name(device), "cuda:0");
    assert_gpu_is_free();
    assert_true(cast(device, READ));
    assert_true(emulator.has_context && emulator.overlapped);
    kernel_device_close(device);
    assert_gpu_is_free();
}

static void takes_the_same_memory_for_any_job(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("cuda");
    assert_true(cast(device, 1));
    size_t taken = emulator.device_bytes;
    assert_in_range(taken, 1, 68 << 20);
    assert_true(cast(device, LARGE));
    assert_int_equal(emulator.device_bytes, taken);
    kernel_device_close(device);
}

static void weights_cross_the_bus_once(void **state)
{
    (void)state;
    enum { ROW = 1024 };
    static float absmax[LARGE / ROW];
    KernelDevice *device = open_fresh("cuda");
    KernelInput *in = KERNEL_PLAIN(weights, sizeof weights);
    KernelGroups rows = {ROW, 0};
    assert_true(kernel_absmax(device, absmax, in, KERNEL_FP32, rows));
    assert_true(kernel_quantize(device, halves, in, (KernelQuant){KERNEL_FP8, 8, KERNEL_FP32}, rows, absmax));
    assert_int_equal(emulator.bytes_sent, sizeof weights + sizeof absmax);
    assert_int_equal(emulator.launches, 3);
    kernel_device_close(device);
}

static void cuda_says_why_it_cannot_run(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("cuda:3");
    assert_false(kernel_device_probe(device));
    assert_string_equal(kernel_device_error(device),
                        "cannot use cuda:3: invalid device ordinal; use device=cpu or device=auto");
    kernel_device_close(device);

    device = open_fresh("cuda");
    emulator.lacks_driver = true;
    assert_false(cast(device, 10));
    assert_non_null(strstr(kernel_device_error(device), "no CUDA driver"));
    assert_int_equal(notices, 0);
    kernel_device_close(device);
}

static void auto_says_once_that_there_is_no_gpu(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("auto");
    emulator.lacks_driver = true;
    assert_true(kernel_device_probe(device));
    assert_true(cast(device, READ) && cast(device, READ));
    assert_int_equal(notices, 1);
    assert_string_equal(last_notice, "cannot use cuda:0: no CUDA driver is installed; going on with the CPU");
    assert_string_equal(kernel_device_name(device), "cpu");
    kernel_device_close(device);
}

static void survives_the_failure_of_every_call(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("cuda");
    assert_true(cast(device, READ));
    kernel_device_close(device);
    for (size_t call = emulator.calls; call > 0; call--) {
        device = open_fresh("cuda");
        emulator.failing_call = call;
        assert_false(cast(device, READ));
        assert_true(cast(device, 1000));
        kernel_device_close(device);

        device = open_fresh("auto");
        emulator.failing_call = call;
        device_set_patience(device, 0);
        assert_true(cast(device, READ) && cast(device, READ) && cast(device, READ));
        assert_int_equal(notices, 1);
        assert_string_equal(kernel_device_name(device), "cpu");
        assert_gpu_is_free();
        kernel_device_close(device);
    }
}

static void auto_leaves_the_gpu_alone_for_short_work(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("auto");
    device_set_patience(device, INFINITY);
    assert_true(cast(device, READ) && cast(device, READ));
    device_set_patience(device, 0);
    for (int i = 0; i < 3; i++)
        assert_true(cast(device, 1000) &&
                    kernel_gather(device, halves, KERNEL_PLAIN(weights, sizeof halves)));
    assert_int_equal(emulator.calls + notices, 0);
    kernel_device_close(device);
}

static void *check_properties(void *device)
{
    static atomic_uint seed;
    bool held = true;
    for (int i = 0; i < 4; i++)
        held &= properties_hold(device, seed++, 0, 20000);
    return held ? device : NULL;
}

static void serves_more_threads_than_it_has_lanes(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("cuda");
    pthread_t threads[12];
    for (size_t i = 0; i < 12; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, check_properties, device), 0);
    for (size_t i = 0; i < 12; i++) {
        void *held = NULL;
        pthread_join(threads[i], &held);
        assert_non_null(held);
    }
    kernel_device_close(device);
}

static void do_nothing(uint8_t *out, KernelFloat to, const uint8_t *in, KernelFloat from, size_t count)
{
    (void)out, (void)to, (void)in, (void)from, (void)count;
}

/* CPU loops that do nothing outrun the emulator by a margin that no load on the machine can close. */
static void auto_gives_back_a_slower_gpu(void **state)
{
    (void)state;
    KernelDevice *device = open_fresh("auto");
    device_set_loops(device, &(Loops){.cast = do_nothing});
    device_set_patience(device, 0);
    bool was_on_gpu = false;
    for (int i = 0; i < 50; i++) {
        assert_true(kernel_cast(device, halves, KERNEL_BF16, KERNEL_PLAIN(weights, READ * 4), KERNEL_FP32));
        was_on_gpu |= strcmp(kernel_device_name(device), "cuda:0") == 0;
    }
    assert_true(was_on_gpu);
    assert_string_equal(kernel_device_name(device), "cpu");
    assert_int_equal(notices, 0);
    assert_gpu_is_free();
    kernel_device_close(device);
}

static RaceStage race_with(double gpu_seconds)
{
    Race race = {0};
    for (int i = 0; i < 4; i++) {
        assert_false(race_wants_gpu(&race));
        race_record_cpu(&race, 1000, 1.0, 4.0);
    }
    race_record_gpu(&race, 1000, 100.0); /* warming up does not count */
    while (race.stage == RACE_GPU_RUNS)
        race_record_gpu(&race, 2000, 2 * gpu_seconds);
    assert_int_equal(race_wants_gpu(&race), race.stage == RACE_GPU_WON);
    return race.stage;
}

static void the_gpu_must_win_clearly(void **state)
{
    (void)state;
    assert_int_equal(race_with(0.7), RACE_GPU_WON);
    assert_int_equal(race_with(0.9), RACE_CPU_WON);
    assert_int_equal(race_with(3.0), RACE_CPU_WON);
}

static void knows_what_cannot_be_quantized(void **state)
{
    (void)state;
    KernelQuant groups = {KERNEL_GROUPWISE, 8, KERNEL_FP32};
    KernelQuant rows = {KERNEL_ROWWISE, 8, KERNEL_FP32};
    assert_false(kernel_can_quantize(groups, INFINITY) || kernel_can_quantize(groups, NAN));
    assert_false(kernel_can_quantize(rows, INFINITY) || kernel_can_quantize(rows, 65520.0F * 127));
    assert_true(kernel_can_quantize(groups, 1e30F) && kernel_can_quantize(rows, 65504.0F * 127));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(refuses_other_names),
        cmocka_unit_test(has_no_context_before_the_first_kernel),
        cmocka_unit_test(takes_the_same_memory_for_any_job),
        cmocka_unit_test(weights_cross_the_bus_once),
        cmocka_unit_test(cuda_says_why_it_cannot_run),
        cmocka_unit_test(auto_says_once_that_there_is_no_gpu),
        cmocka_unit_test(survives_the_failure_of_every_call),
        cmocka_unit_test(auto_leaves_the_gpu_alone_for_short_work),
        cmocka_unit_test(serves_more_threads_than_it_has_lanes),
        cmocka_unit_test(auto_gives_back_a_slower_gpu),
        cmocka_unit_test(the_gpu_must_win_clearly),
        cmocka_unit_test(knows_what_cannot_be_quantized),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

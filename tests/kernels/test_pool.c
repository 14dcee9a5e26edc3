#include "kernels/kernels.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { CALLERS = 6, OUTER = 40, INNER = 50 };

static void count_visit(void *visits, size_t index)
{
    ((atomic_int *)visits)[index]++;
}

static void visit_row(void *visits, size_t row)
{
    kernel_parallel_for(INNER, count_visit, (atomic_int *)visits + row * INNER);
}

static void *visit_all(void *visits)
{
    kernel_parallel_for(0, count_visit, visits);
    kernel_parallel_for(OUTER, visit_row, visits);
    return NULL;
}

static void nested_loops_from_many_threads_run_each_task_once(void **state)
{
    (void)state;
    static atomic_int visits[CALLERS][OUTER * INNER];
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&callers[i], NULL, visit_all, visits[i]), 0);
    for (size_t i = 0; i < CALLERS; i++) {
        pthread_join(callers[i], NULL);
        for (size_t task = 0; task < (size_t)OUTER * INNER; task++)
            assert_int_equal(visits[i][task], 1);
    }
}

static void meet(void *barrier, size_t index)
{
    (void)index;
    pthread_barrier_wait(barrier);
}

/* Returns only if a task runs on every core at once; the alarm ends the process otherwise. */
static void meet_on_every_core(void)
{
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, (unsigned)kernel_thread_count());
    alarm(60);
    kernel_parallel_for(kernel_thread_count(), meet, &barrier);
    alarm(0);
    pthread_barrier_destroy(&barrier);
}

static void uses_every_core_before_and_after_a_fork(void **state)
{
    (void)state;
    meet_on_every_core();
    pid_t child = fork();
    if (child == 0) {
        meet_on_every_core();
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(uses_every_core_before_and_after_a_fork),
        cmocka_unit_test(nested_loops_from_many_threads_run_each_task_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

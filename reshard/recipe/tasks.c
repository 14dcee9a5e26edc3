#include "reshard/recipe/tasks.h"

enum {
    TASK = 2 << 20,
    TASKS_AHEAD = 16, /* how far prefetching runs ahead of the tasks that are running */
};

void tasks_add(Arena *arena, Tasks *tasks, Segment segment)
{
    segment.first_task = tasks->count;
    PUSH(arena, tasks->segments, segment);
    tasks->count += howmany(segment.range.size, TASK);
}

/* The segment that is the task's alone. */
static Segment task_segment(const Tasks *tasks, size_t index)
{
    size_t low = 0;
    size_t high = tasks->segments.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (tasks->segments.items[middle].first_task <= index)
            low = middle;
        else
            high = middle;
    }
    Segment own = tasks->segments.items[low];
    Range rest = own.range;
    range_take(&rest, (uint64_t)(index - own.first_task) * TASK);
    own.range = range_take(&rest, TASK);
    own.after += rest.size;
    return own;
}

typedef struct {
    const Tasks *tasks;
    const Reading *parent;
    TaskPrefetch *prefetch;
    TaskWork *work;
    void *context;
    atomic_bool failed;
} Run;

static void run_task(void *context, size_t index)
{
    Run *run = context;
    if (run->failed)
        return;
    Error error;
    Reading reading = {.runtime = run->parent->runtime, .what = run->parent->what, .error = &error};
    reading.interrupted = run->parent->interrupted;
    size_t last = index + kernel_thread_count() + TASKS_AHEAD;
    for (size_t ahead = index ? last : 0; ahead <= last && ahead < run->tasks->count; ahead++)
        run->prefetch(&reading, task_segment(run->tasks, ahead));
    bool ok = reading_goes_on(&reading) && run->work(run->context, &reading, task_segment(run->tasks, index));
    if (!reading_end(&reading, ok) && !atomic_exchange(&run->failed, true))
        *run->parent->error = error;
}

bool tasks_run(const Tasks *tasks, const Reading *parent, TaskPrefetch *prefetch, TaskWork *work,
               void *context)
{
    Run run = {tasks, parent, prefetch, work, context, false};
    kernel_parallel_for(tasks->count, run_task, &run);
    return !run.failed;
}

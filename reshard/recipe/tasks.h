/* Reading long ranges on all cores, in tasks of a few MiB, with storage asked ahead. Private to this folder.
 */
#pragma once

#include "reshard/recipe/nodes/node.h"

typedef struct {
    Range range;
    uint64_t after; /* bytes from its end to the end of the whole that it is part of */
    void *subject;  /* the caller's */
    size_t first_task;
} Segment;

/* A zeroed one is empty. */
typedef struct {
    VECTOR(Segment) segments;
    size_t count;
} Tasks;

void tasks_add(Arena *arena, Tasks *tasks, Segment segment);

/* Both get one task's part of a segment, and a reading of their own that does not use the cache. */
typedef void TaskPrefetch(Reading *reading, Segment segment);
typedef bool TaskWork(void *context, Reading *reading, Segment segment);

/* Stops at the first failure, which becomes the parent's. */
bool tasks_run(const Tasks *tasks, const Reading *parent, TaskPrefetch *prefetch, TaskWork *work,
               void *context);

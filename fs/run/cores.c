#include "fs/run/cores.h"

#include <dirent.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* Returns whether the thread gained a core. Its cpuset may allow fewer than it is offered. */
static bool lend_to_thread(pid_t thread, const cpu_set_t *own)
{
    cpu_set_t before;
    cpu_set_t after;
    if (thread <= 0 || sched_getaffinity(thread, sizeof before, &before))
        return false;
    CPU_OR(&after, &before, own);
    return !CPU_EQUAL(&before, &after) && !sched_setaffinity(thread, sizeof after, &after) &&
           !sched_getaffinity(thread, sizeof after, &after) && !CPU_EQUAL(&before, &after);
}

void cores_lend(pid_t daemon)
{
    cpu_set_t own;
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", daemon);
    DIR *threads = sched_getaffinity(0, sizeof own, &own) ? NULL : opendir(path);
    if (!threads)
        return;
    /* A thread that starts meanwhile may inherit the old cores, so go round until none gains any. */
    for (bool gained = true; gained; rewinddir(threads)) {
        gained = false;
        for (const struct dirent *thread; (thread = readdir(threads));)
            gained |= lend_to_thread((pid_t)strtol(thread->d_name, NULL, 10), &own);
    }
    closedir(threads);
}

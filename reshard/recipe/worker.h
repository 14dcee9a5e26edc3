/* A thread that does jobs which no reader waits for, from a bounded queue. Private to this folder. */
#pragma once

#include "reshard/recipe/nodes/node.h"

/* Its failures concern no one: whoever needs the bytes will meet them again. */
typedef void Job(Reading *reading, Range range);

typedef struct Worker Worker;

/* A `humble` worker runs only on cores that nothing else wants. */
Worker *worker_open(Runtime *runtime, size_t capacity, bool humble, Error *error);

/* Drops the jobs that are left. Accepts NULL. */
void worker_close(Worker *worker);

/* Queues a job on a range within `what`, which is held until the job ends. False if the queue is full, or
 * holds too many other owners. */
bool worker_add(Worker *worker, const Readable *what, Job *job, Range range);

/* Does the jobs queued so far, on all cores and at the caller's priority. */
void worker_flush(Worker *worker);

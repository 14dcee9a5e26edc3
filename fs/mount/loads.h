/* Keeps one load from getting files of two saves.
 *
 * A load is midway when some shards of a folder were opened or read in the last minute, and others were not.
 * If the folder has come to show another save by then, opening the rest fails. Serving them from the old save
 * would be no cure: a job that had only just started would get those, and the others from the new one.
 * Everything here is thread-safe.
 */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "reshard/tree/engine.h"

typedef struct Load Load;

typedef struct {
    pthread_mutex_t lock;
    LIST_HEAD(, Load) loads;
    LIST_HEAD(, Config) configs;
} Loads;

/* A file that is about to be opened. */
typedef struct {
    Engine *engine;
    Runtime *runtime;
    const View *view;
    const char *path;
    const Entry *entry;
    const Origin *origin;
} Opening;

/* Fails with EIO if the file is a shard that would not fit what its load has opened. Otherwise counts it, and
 * for a shard stores the load, which the caller is to leave. */
bool loads_admit(Loads *loads, const Opening *opening, Load **load, Error *error);

/* Both accept NULL. A read keeps the load going, however long one shard takes. */
void load_note_read(Load *load);
void load_leave(Load *load);

/* For when every load has been left. */
void loads_clear(Loads *loads);

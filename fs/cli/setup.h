/* The engine and the runtime, opened the way every command needs them. */
#pragma once

#include <limits.h>

#include "reshard/tree/engine.h"

typedef struct {
    Engine *engine;
    Runtime *runtime;          /* NULL until setup_start() */
    char cache[PATH_MAX];      /* the cache folder, resolved; "" if there is none */
    bool source_is_recognized; /* whether a later process will find what this one caches */
} Setup;

/* Opens the source, and leaves the cache folder out of its views. Reads no shard yet. */
bool setup_open(Setup *setup, const char *source, const Options *options, Error *error);

/* Leaves a resolved path that ckptfs itself fills out of the views, if it lies inside the source. Refuses the
 * source's own folder. `role` names it for that message, as "the save folder". */
bool setup_exclude(Setup *setup, const char *path, const char *role, Error *error);

/* Checks the newest tag against the view, if there is one, and opens the runtime. Call it after any fork. */
bool setup_start(Setup *setup, const Options *options, Error *error);

/* Finishes what the cache has pending, and closes both; for SCOPED(setup). Accepts a zeroed one. */
void drop_setup(Setup *setup);

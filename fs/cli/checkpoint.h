/* The engine and the runtime, opened the way every command needs them. */
#pragma once

#include "reshard/engine.h"

typedef struct {
    Engine *engine;
    Runtime *runtime; /* NULL until checkpoint_start() */
} Checkpoint;

/* Opens the source, and leaves the cache folder out of its views. Reads no shard yet. */
bool checkpoint_open(Checkpoint *checkpoint, const char *source, const Options *options, Error *error);

/* Leaves a resolved path that ckptfs itself fills out of the views, if it lies inside the source. Refuses the
 * source's own folder. `role` names it for that message, as "the save folder". */
bool checkpoint_set_aside(Checkpoint *checkpoint, const char *path, const char *role, Error *error);

/* Checks the newest tag against the view, if there is one, and opens the runtime. Call it after any fork. */
bool checkpoint_start(Checkpoint *checkpoint, const Options *options, Error *error);

/* Finishes what the cache has pending, and closes both; for SCOPED(checkpoint). Accepts a zeroed one. */
void drop_checkpoint(Checkpoint *checkpoint);

/* What the requests of one mount share. Nothing here changes while it is served. */
#pragma once

#include "fs/mount/handle.h"
#include "fs/save/overlay.h"

typedef struct {
    const Options *options;
    Engine *engine;
    Runtime *runtime;
    Overlay *overlay; /* NULL without save= */
    Nodes *nodes;
    Handles *handles;
} Mount;

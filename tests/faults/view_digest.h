/* Reads a whole view through the engine, as a copy of the mount would. */
#pragma once

#include "reshard/tree/engine.h"

/* Folds every name, size and byte into `crc`. Of a file longer than twice `edge`, reads only that much at
 * each end. */
bool view_digest(Engine *engine, Runtime *runtime, const View *view, uint64_t edge, uint32_t *crc,
                 Error *error);

/* Removes a folder and all in it, if it is there. */
void remove_tree(const char *path);

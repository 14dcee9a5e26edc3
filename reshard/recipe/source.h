/* One version of one source file, open and mapped for as long as its arena lives. Never written. */
#pragma once

#include <stdint.h>
#include <sys/stat.h>

#include "reshard/base/arena.h"

typedef struct Source Source;

/* Opens a regular file, following links. `name` is what messages call it. Reads none of its data. */
Source *source_open(Arena *arena, const char *path, const char *name);

const char *source_name(const Source *source);
const char *source_path(const Source *source);
const struct stat *source_stat(const Source *source); /* as it was when opened */

/* Whether its path still leads to this very version. Thread-safe. */
bool source_is_current(const Source *source);

/* Disk space for bytes that are too many for memory: ranges of one unnamed file, in $TMPDIR or /var/tmp, so
 * that thousands of them cost one descriptor. Thread-safe. */
#pragma once

#include <stdint.h>

#include "reshard/base/error.h"

/* A zeroed Spill is empty. */
typedef struct {
    int fd;
    unsigned forks;
    uint64_t offset;
    uint64_t size;
} Spill;

bool spill_reserve(Spill *spill, uint64_t size, Error *error);
void spill_release(Spill *spill);

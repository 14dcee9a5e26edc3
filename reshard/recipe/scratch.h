/* Temporary memory for reads: a stack for each thread, which is reused and so stays in the CPU's cache. */
#pragma once

#include <stddef.h>

#include "reshard/base/error.h"

typedef struct {
    size_t used;
    struct Overflow *overflow;
} ScratchMark;

/* Uninitialized memory, aligned for any type and valid to the end of the innermost SCRATCH_SCOPE. */
void *scratch_take(size_t size, Error *error);

ScratchMark scratch_mark(void);
void scratch_release(const ScratchMark *mark);

#define SCRATCH_SCOPE \
    __attribute__((cleanup(scratch_release), unused)) ScratchMark scratch_scope = scratch_mark()

/* One thread's read in progress, and the place its bytes go. Private to this folder. */
#pragma once

#include "kernels/kernels.h"
#include "reshard/cache/ring.h"
#include "reshard/recipe/read.h"
#include "reshard/recipe/scratch.h"

enum {
    STEP = 256 << 10,      /* bytes that are worked on at a time, to stay in the CPU's cache */
    BAND = 1 << 20,        /* the same for a transpose, which visits every row of its input each time */
    LARGE_STEP = 8 << 20,  /* for a kernel that runs on a GPU */
    SHORTEST_PIECE = 1024, /* less than this is quicker to copy than to point to */
    MAX_PIECES = 1000,     /* under IOV_MAX, with room for a sink's own */
    MAX_HELD = 16,
};

typedef struct {
    Runtime *runtime;
    const Readable *what; /* NULL for a parser */
    Error *error;
    const atomic_bool *interrupted; /* may be NULL */
    bool uses_cache;
    bool works_ahead; /* prefetching makes the bytes, rather than only ask storage for their sources */
    uint64_t source_bytes;

    /* The sources touched so far. */
    Source **sources;
    size_t source_count;
    size_t source_capacity;

    /* The extents that its output points into. */
    Extent *held[MAX_HELD];
    size_t held_count;
} Reading;

/* Fails if the reading was interrupted; long loops ask now and then. */
bool reading_goes_on(Reading *reading);

/* Notes that `used` bytes of a source go into the result. */
bool reading_touch(Reading *reading, Source *source, uint64_t used);

/* Whether all that was read so far is true. Ask before any result is handed out or remembered. */
bool reading_check(Reading *reading);

/* Must end every reading. Returns `ok` unless a source has changed, which also explains any other failure. */
bool reading_end(Reading *reading, bool ok);

KernelDevice *reading_device(const Reading *reading);

/* The bytes to give a kernel at a time: a STEP, or more for a GPU. */
size_t reading_step(const Reading *reading);

/* Turns a kernel's result into the reading's, and counts the bytes it computed. */
bool reading_ran_kernel(Reading *reading, bool ok, size_t computed);

/* Bytes in order. With `pieces`, long ones that already lie in memory are pointed to rather than copied. */
typedef struct {
    char *free; /* has room for all that is still to come */
    struct iovec *pieces;
    int count;
    int capacity;
} Output;

static inline Output output_into(void *memory)
{
    return (Output){.free = memory};
}

/* An output of pieces for `size` bytes, in scratch memory. */
bool output_open(Output *out, size_t size, Error *error);

/* Returns where to write the next `size` bytes. */
void *output_reserve(Output *out, size_t size);

/* Adds bytes that outlast the reading. */
void output_refer(Output *out, const void *bytes, size_t size);

/* Adds part of a held extent, and takes over the hold. */
void reading_output_extent(Reading *reading, Output *out, Extent *extent, size_t offset, size_t size);

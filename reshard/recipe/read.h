/* The only data path: bytes out of a recipe. Everything here is thread-safe and holds no lock across I/O. */
#pragma once

#include <stdatomic.h>
#include <sys/uio.h>

#include "reshard/recipe/recipe.h"

/* Counters for the whole process. */
typedef struct {
    atomic_uint_fast64_t bytes_served;      /* counted by whoever hands bytes to a user */
    atomic_uint_fast64_t bytes_computed;    /* output of cast, quantize, sum, mean and transpose kernels */
    atomic_uint_fast64_t bytes_hashed;      /* source bytes put through SHA-256 */
    atomic_uint_fast64_t source_bytes_read; /* whether mapped or read */
    atomic_uint_fast64_t cache_hits;
    atomic_uint_fast64_t cache_misses;
    atomic_uint_fast64_t plans_made;
    atomic_uint_fast64_t files_laid_out;
} Stats;

extern Stats stats;

typedef enum { CACHE_AUTO, CACHE_ALL, CACHE_OFF } CacheMode;

typedef struct {
    const char *device;    /* "auto", "cpu", "cuda" or "cuda:N"; NULL means cpu */
    const char *cache_dir; /* absolute; NULL for the default */
    uint64_t cache_max;    /* 0 for a tenth of that disk */
    CacheMode cache;
    bool warming; /* when the queue for the cache is full, readers work it off rather than skip it */
} RuntimeOptions;

/* What reads run on: a device and a cache. */
typedef struct Runtime Runtime;

/* Starts threads, and fails if device=cuda has no GPU: call it after any fork. */
Runtime *runtime_open(const RuntimeOptions *options, Error *error);

/* Waits until the CRCs, and the cached recipes that have been read whole, are in the cache. */
void runtime_flush(Runtime *runtime);
void runtime_close(Runtime *runtime); /* flushes first */

const char *runtime_device(const Runtime *runtime); /* where kernels run at present */
uint64_t runtime_cache_bytes(Runtime *runtime);

/* A recipe, and a hold on the memory it lives in, which background work takes to outlast the read.
 * Without `retain` there is no such work. A recipe is read on one runtime only. */
typedef struct {
    const Recipe *recipe;
    void *owner;
    void (*retain)(void *owner);
    void (*release)(void *owner);
} Readable;

/* Receives the bytes of one read. The pieces may point into mappings, so they are for a system call, which
 * fails with EFAULT where touching them would raise SIGBUS; they are valid until the sink returns. */
typedef bool (*Sink)(void *context, const struct iovec *pieces, int count, Error *error);

/* Produces `size` bytes at `offset`, a range within the recipe and of a few MiB at most, and passes them to
 * `sink` in one call, contiguous source data with no copy. It does not call `sink` if they cannot be had, or
 * if a source they come from has changed (ESTALE). It looks again afterwards, so it can fail after a sink
 * that succeeded. Bytes from the cache are those of the original sources, whatever has become of these. */
bool recipe_read(Runtime *runtime, const Readable *what, uint64_t offset, size_t size, Sink sink,
                 void *context, Error *error);

/* The same, into memory. */
bool recipe_copy(Runtime *runtime, const Readable *what, uint64_t offset, size_t size, void *out,
                 Error *error);

/* Starts in the background what the first reader of a zip archive waits for: the pass that finds its CRCs. A
 * failure is left for that reader to meet. */
void recipe_prepare(Runtime *runtime, const Readable *what);

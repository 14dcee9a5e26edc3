#include "reshard/recipe/reading.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "reshard/recipe/runtime.h"

Stats stats;

bool reading_goes_on(Reading *reading)
{
    return !reading->interrupted || !*reading->interrupted || error_set(reading->error, EINTR, "interrupted");
}

static bool grow_sources(Reading *reading)
{
    size_t capacity = reading->source_capacity ? 2 * reading->source_capacity : 16;
    Source **sources = (Source **)reallocarray((void *)reading->sources, capacity, sizeof(Source *));
    if (!sources)
        return error_set(reading->error, ENOMEM, "out of memory");
    reading->sources = sources;
    reading->source_capacity = capacity;
    return true;
}

bool reading_touch(Reading *reading, Source *source, uint64_t used)
{
    reading->source_bytes += used;
    for (size_t i = reading->source_count; i > 0; i--)
        if (reading->sources[i - 1] == source)
            return true;
    if (reading->source_count == reading->source_capacity && !grow_sources(reading))
        return false;
    reading->sources[reading->source_count++] = source;
    return true;
}

bool reading_check(Reading *reading)
{
    stats.source_bytes_read += reading->source_bytes;
    reading->source_bytes = 0;
    for (size_t i = 0; i < reading->source_count; i++)
        if (!source_check(reading->sources[i], reading->error))
            return false;
    return true;
}

bool reading_end(Reading *reading, bool ok)
{
    ok = reading_check(reading) && ok;
    while (reading->held_count)
        extent_release(reading->held[--reading->held_count]);
    free((void *)reading->sources);
    return ok;
}

KernelDevice *reading_device(const Reading *reading)
{
    return reading->runtime->device;
}

size_t reading_step(const Reading *reading)
{
    return kernel_device_wants_large_jobs(reading_device(reading)) ? LARGE_STEP : STEP;
}

bool reading_ran_kernel(Reading *reading, bool ok, size_t computed)
{
    if (!ok)
        return error_set(reading->error, EIO, "%s", kernel_device_error(reading_device(reading)));
    stats.bytes_computed += computed;
    return true;
}

bool output_open(Output *out, size_t size, Error *error)
{
    size_t most = 2 * (size / SHORTEST_PIECE) + 2;
    *out = (Output){.capacity = most < MAX_PIECES ? (int)most : MAX_PIECES};
    out->pieces = scratch_take((size_t)out->capacity * sizeof *out->pieces, error);
    out->free = out->pieces ? scratch_take(size, error) : NULL;
    return out->free != NULL;
}

static void add_piece(Output *out, const void *bytes, size_t size)
{
    struct iovec *last = out->count ? &out->pieces[out->count - 1] : NULL;
    if (last && (char *)last->iov_base + last->iov_len == bytes)
        last->iov_len += size;
    else
        out->pieces[out->count++] = (struct iovec){(void *)bytes, size};
}

void *output_reserve(Output *out, size_t size)
{
    char *place = out->free;
    out->free += size;
    if (out->pieces)
        add_piece(out, place, size);
    return place;
}

void output_refer(Output *out, const void *bytes, size_t size)
{
    /* The last piece is kept free, for copying all the rest into. */
    if (size >= SHORTEST_PIECE && out->count + 1 < out->capacity)
        add_piece(out, bytes, size);
    else
        memcpy(output_reserve(out, size), bytes, size);
}

void reading_output_extent(Reading *reading, Output *out, Extent *extent, size_t offset, size_t size)
{
    if (out->pieces && size >= SHORTEST_PIECE && reading->held_count < MAX_HELD) {
        reading->held[reading->held_count++] = extent;
        output_refer(out, extent->bytes + offset, size);
    } else {
        memcpy(output_reserve(out, size), extent->bytes + offset, size);
        extent_release(extent);
    }
}

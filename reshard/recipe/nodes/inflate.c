/* A deflate stream. It cannot seek, so the first read of a part unpacks all of it to disk. */
#include <errno.h>
#include <inttypes.h>
#include <libdeflate.h>
#include <string.h>
#include <zlib.h>

#include "reshard/cache/io.h"
#include "reshard/recipe/nodes/crc.h"
#include "reshard/recipe/once.h"
#include "reshard/recipe/spill.h"

enum { MAX_RATIO = 1032 }; /* no deflate stream expands more */

typedef struct {
    Recipe node;
    const Recipe *stream;
    const char *label;
    uint32_t crc;
    Once spilled;
    Spill spill;
} Inflate;

static bool report_damage(Reading *reading, const Inflate *self)
{
    return error_set(reading->error, EIO, "%s is damaged: it does not unpack to its %" PRIu64 " bytes",
                     self->label, self->node.size);
}

/* Puts bytes into `memory`, or without that into the spill. */
static bool store(Reading *reading, const Inflate *self, char *memory, uint64_t at, const void *bytes,
                  size_t size)
{
    if (size > self->node.size - at)
        return report_damage(reading, self);
    if (memory) {
        memcpy(memory + at, bytes, size);
        return true;
    }
    return write_exactly(self->spill.fd, bytes, size, self->spill.offset + at) ||
           error_from_errno(reading->error, "cannot unpack %s (TMPDIR names the folder for that)",
                            self->label);
}

static bool run_inflater(Reading *reading, const Inflate *self, z_stream *zip, char *memory)
{
    SCRATCH_SCOPE;
    Bytef *packed = scratch_take(STEP, reading->error);
    Bytef *plain = packed ? scratch_take(STEP, reading->error) : NULL;
    if (!plain)
        return false;
    Range rest = range_all(self->stream);
    uint64_t done = 0;
    uint32_t crc = 0;
    for (int status = Z_OK; status != Z_STREAM_END;) {
        if (zip->avail_in == 0) {
            Range step = range_take(&rest, STEP);
            if (!range_copy(reading, step, packed))
                return false;
            zip->next_in = packed;
            zip->avail_in = (uInt)step.size;
        }
        zip->next_out = plain;
        zip->avail_out = STEP;
        status = inflate(zip, Z_NO_FLUSH);
        if (status == Z_MEM_ERROR)
            return error_set(reading->error, ENOMEM, "out of memory");
        if (status != Z_OK && status != Z_STREAM_END)
            return report_damage(reading, self);
        if (!store(reading, self, memory, done, plain, STEP - zip->avail_out))
            return false;
        crc = libdeflate_crc32(crc, plain, STEP - zip->avail_out);
        done += STEP - zip->avail_out;
    }
    if (done != self->node.size)
        return report_damage(reading, self);
    return !self->crc || crc == self->crc || crc_report_damage(reading->error, self->label, crc, self->crc);
}

static bool unpack(Reading *reading, const Inflate *self, char *memory)
{
    z_stream zip = {0};
    if (inflateInit2(&zip, -MAX_WBITS) != Z_OK)
        return error_set(reading->error, ENOMEM, "out of memory");
    bool ok = run_inflater(reading, self, &zip, memory);
    inflateEnd(&zip);
    return ok;
}

static bool ensure_spilled(Reading *reading, Inflate *self)
{
    if (!once_claim(&self->spilled))
        return true;
    bool ok = spill_reserve(&self->spill, self->node.size, reading->error) && unpack(reading, self, NULL) &&
              reading_check(reading);
    if (!ok)
        spill_release(&self->spill);
    once_finish(&self->spilled, ok);
    return ok;
}

static bool inflate_read(Reading *reading, Range range, Output *out)
{
    Inflate *self = (Inflate *)range.of;
    char *memory = output_reserve(out, range.size);
    if (range.size == self->node.size && self->spilled != ONCE_DONE)
        return unpack(reading, self, memory);
    if (!ensure_spilled(reading, self))
        return false;
    return read_exactly(self->spill.fd, memory, range.size, self->spill.offset + range.offset) ||
           error_from_errno(reading->error, "cannot read the unpacked copy of %s", self->label);
}

static bool inflate_inputs(Range range, Visit *visit, void *context)
{
    return visit(context, range_all(((const Inflate *)range.of)->stream), 1);
}

static const Kind inflate_kind = {
    .name = "inflate",
    .read = inflate_read,
    .inputs = inflate_inputs,
    .prefetch = prefetch_nothing,
};

static void release_spill(void *self)
{
    spill_release(&((Inflate *)self)->spill);
}

const Recipe *recipe_inflate(Arena *arena, const Recipe *stream, uint64_t size, uint32_t crc,
                             const char *label)
{
    if (size / MAX_RATIO > stream->size)
        refuse("%s is damaged: %" PRIu64 " compressed bytes cannot hold %" PRIu64, label, stream->size, size);
    Inflate *self = NEW_NODE(arena, Inflate, &inflate_kind, size);
    self->stream = node_adopt(&self->node, stream);
    self->label = arena_strdup(arena, label);
    self->crc = crc;
    arena_defer(arena, release_spill, self);
    return &self->node;
}

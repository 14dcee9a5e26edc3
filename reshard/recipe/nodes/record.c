/* Records of source archives, and the CRCs that follow from theirs. */
#include <errno.h>
#include <libdeflate.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

#include "reshard/recipe/nodes/crc.h"

uint32_t crc_shift(uint32_t crc, uint64_t after)
{
    return (uint32_t)crc32_combine(crc, 0, (z_off_t)after);
}

static bool append_known_crc(void *context, Range range, double share)
{
    (void)share;
    uint32_t *crc = context;
    uint32_t next;
    if (!range_known_crc(range, &next))
        return false;
    *crc = crc_shift(*crc, range.size) ^ next;
    return true;
}

bool range_known_crc(Range range, uint32_t *crc)
{
    const Kind *kind = range.of->kind;
    *crc = 0;
    if (range.size == 0)
        return true;
    if (kind->known_crc)
        return kind->known_crc(range, crc);
    return kind->verbatim && range_inputs(range, append_known_crc, crc);
}

static void add_to_crc(void *crc, const void *bytes, size_t size)
{
    *(uint32_t *)crc = libdeflate_crc32(*(uint32_t *)crc, bytes, size);
}

bool range_add_to_crc(Reading *reading, Range range, uint32_t *crc)
{
    return range_stream(reading, range, add_to_crc, crc);
}

bool recipe_known_crc(const Recipe *recipe, uint32_t *crc)
{
    return range_known_crc(range_all(recipe), crc);
}

static bool record_narrow(Range *range)
{
    range->of = ((const Record *)range->of)->bytes;
    return true;
}

static bool record_read(Reading *reading, Range range, Output *out)
{
    record_narrow(&range);
    return range_read(reading, range, out);
}

static bool record_inputs(Range range, Visit *visit, void *context)
{
    record_narrow(&range);
    return visit(context, range, 1);
}

static bool record_crc(Range range, uint32_t *crc)
{
    *crc = ((const Record *)range.of)->crc;
    return range.size == range.of->size;
}

static const Kind record_kind = {
    .name = "record",
    .verbatim = true,
    .read = record_read,
    .inputs = record_inputs,
    .narrow = record_narrow,
    .known_crc = record_crc,
};

const Recipe *recipe_record(Arena *arena, const Recipe *bytes, uint32_t crc, const char *name,
                            const char *archive)
{
    if (crc == 0)
        return bytes;
    Record *record = node_new(arena, sizeof(Record) + strlen(name) + 1, &record_kind, bytes->size);
    record->node.flags = HAS_RECORD;
    record->bytes = node_adopt(&record->node, bytes);
    record->archive = archive;
    memcpy(record->name, name, strlen(name) + 1);
    record->crc = crc;
    return &record->node;
}

Record *node_record(const Recipe *node)
{
    return node->kind == &record_kind ? (Record *)node : NULL;
}

typedef struct {
    Visit *visit;
    void *context;
    double share;
} RecordWalk;

static bool walk_to_records(void *context, Range range, double share)
{
    RecordWalk walk = *(const RecordWalk *)context;
    walk.share *= share;
    if (node_record(range.of))
        return !range.size || walk.visit(walk.context, range, walk.share);
    return !(range.of->flags & HAS_RECORD) || range_inputs(range, walk_to_records, &walk);
}

bool range_records(Range range, Visit *visit, void *context)
{
    return walk_to_records(&(RecordWalk){visit, context, 1}, range, 1);
}

static bool find_in_file(void *found, Range range, double share)
{
    (void)share;
    if (!node_source(range.of))
        return range_inputs(range, find_in_file, found);
    *(Range *)found = range;
    return false;
}

Range record_stored(const Record *record)
{
    Range found = range_all(record->bytes);
    find_in_file(&found, found, 1);
    return found;
}

bool crc_report_damage(Error *error, const char *label, uint32_t found, uint32_t saved)
{
    return error_set(
        error, EIO,
        "%s is damaged: its CRC-32 is %08x, but the archive says %08x; restore the file from a good copy",
        label, found, saved);
}

bool record_verify(Record *record, uint32_t found, Error *error)
{
    if (found == record->crc) {
        record->verified = true;
        return true;
    }
    /* Another thread may have summed bytes that changed under it. */
    Source *source = node_source(record_stored(record).of);
    if (source && !source_check(source, error))
        return false;
    char label[sizeof error->message];
    snprintf(label, sizeof label, "record %s of %s", record->name, record->archive);
    crc_report_damage(error, label, found, record->crc);
    if (source && !strstr(record->archive, source_name(source)))
        error_set(error, EIO, "%s: %s", source_name(source), error->message);
    return false;
}

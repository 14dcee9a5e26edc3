/* Records of source archives, and the CRCs that follow from theirs. */
#include <errno.h>
#include <string.h>
#include <zlib.h>

#include "reshard/recipe/crc.h"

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

const Recipe *recipe_record(Arena *arena, const Recipe *bytes, uint32_t crc, const char *label)
{
    if (crc == 0)
        return bytes;
    Record *record = NEW_NODE(arena, Record, &record_kind, bytes->size);
    record->node.traits = HAS_RECORD;
    record->bytes = node_adopt(&record->node, bytes);
    record->label = arena_strdup(arena, label);
    record->crc = crc;
    return &record->node;
}

Record *node_record(const Recipe *node)
{
    return node->kind == &record_kind ? (Record *)node : NULL;
}

static bool find_file_name(void *name, Range range, double share)
{
    (void)share;
    Source *source = node_source(range.of);
    if (source)
        *(const char **)name = source_name(source);
    return !source && range_inputs(range, find_file_name, name);
}

bool record_verify(Record *record, uint32_t found, Error *error)
{
    if (found == record->crc) {
        record->verified = true;
        return true;
    }
    const char *file = "";
    find_file_name((void *)&file, range_all(record->bytes), 1);
    bool named = strstr(record->label, file) != NULL;
    return error_set(
        error, EIO,
        "%s%s%s is damaged: its CRC-32 is %08x, but the archive says %08x; restore the file from a good copy",
        named ? "" : file, named ? "" : ": ", record->label, found, record->crc);
}

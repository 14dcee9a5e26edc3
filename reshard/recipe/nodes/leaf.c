/* Recipes with no inputs: literal bytes, zeros and source files. */
#include <libdeflate.h>
#include <string.h>

#include "reshard/recipe/nodes/crc.h"

typedef struct {
    Recipe node;
    char bytes[];
} Literal;

static const char *literal_bytes(Range range)
{
    return ((const Literal *)range.of)->bytes + range.offset;
}

static bool literal_read(Reading *reading, Range range, Output *out)
{
    (void)reading;
    output_refer(out, literal_bytes(range), range.size);
    return true;
}

static void literal_describe(Range range, Hash *hash)
{
    hash_add(hash, literal_bytes(range), range.size);
}

static bool literal_crc(Range range, uint32_t *crc)
{
    *crc = libdeflate_crc32(0, literal_bytes(range), range.size);
    return true;
}

static const Kind literal_kind = {
    .name = "literal",
    .read = literal_read,
    .describe = literal_describe,
    .known_crc = literal_crc,
};

const Recipe *recipe_literal(Arena *arena, const void *bytes, size_t size)
{
    Literal *literal = node_new(arena, size_sum(sizeof(Literal), size), &literal_kind, size);
    if (size)
        memcpy(literal->bytes, bytes, size);
    return &literal->node;
}

static bool zeros_read(Reading *reading, Range range, Output *out)
{
    (void)reading;
    memset(output_reserve(out, range.size), 0, range.size);
    return true;
}

/* Zeros only shift the register, which starts as all ones and is inverted at the end. */
static bool zeros_crc(Range range, uint32_t *crc)
{
    *crc = ~crc_shift(UINT32_MAX, range.size);
    return true;
}

static const Kind zeros_kind = {.name = "zeros", .read = zeros_read, .known_crc = zeros_crc};

const Recipe *recipe_zeros(Arena *arena, uint64_t size)
{
    return NEW_NODE(arena, Recipe, &zeros_kind, size);
}

typedef struct {
    Recipe node;
    Source *source;
} File;

static bool file_read(Reading *reading, Range range, Output *out)
{
    Source *source = node_source(range.of);
    if (!reading_touch(reading, source, range.size))
        return false;
    if (!reading->what)
        return source_read(source, range.offset, range.size, output_reserve(out, range.size), reading->error);
    output_refer(out, mapping_bytes(source_mapping(source)) + range.offset, range.size);
    return true;
}

static void file_prefetch(Reading *reading, Range range)
{
    if (reading->works_ahead)
        source_populate(node_source(range.of), range.offset, range.size);
    else
        source_prefetch(node_source(range.of), range.offset, range.size);
}

static const Kind file_kind = {
    .name = "file",
    .read = file_read,
    .prefetch = file_prefetch,
};

const Recipe *recipe_source(Arena *arena, Source *source)
{
    File *file = NEW_NODE(arena, File, &file_kind, (uint64_t)source_stat(source)->st_size);
    file->node.flags = HAS_SOURCE | (source_is_settled(source) ? 0 : IS_UNSETTLED);
    file->source = source;
    return &file->node;
}

Source *node_source(const Recipe *node)
{
    return node->kind == &file_kind ? ((const File *)node)->source : NULL;
}

Source *recipe_as_source(const Recipe *recipe)
{
    Range range = range_narrow(range_all(recipe));
    return range.size == range.of->size ? node_source(range.of) : NULL;
}

bool range_locate(Reading *reading, Range range, uint64_t used, const char **bytes)
{
    range = range_narrow(range);
    Source *source = node_source(range.of);
    if (source) {
        *bytes = mapping_bytes(source_mapping(source)) + range.offset;
        return reading_touch(reading, source, used);
    }
    *bytes = range.of->kind == &literal_kind ? literal_bytes(range) : NULL;
    return true;
}

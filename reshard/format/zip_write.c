#include "reshard/format/bytes.h"
#include "reshard/format/zip.h"

enum { ALIGNMENT = 64, PADDING_EXTRA = 'F' | 'B' << 8 }; /* as torch pads, for torch.load(mmap=True) */
enum { VERSION_PLAIN = 20, VERSION_ZIP64 = 45, MADE_ON_UNIX = 3 << 8 };
enum { FIRST_OF_1980 = 1 << 5 | 1, REGULAR_FILE = 0100644 };

typedef VECTOR(const Recipe *) Recipes;

/* A stretch of the archive: literal bytes, with recipes between them. */
typedef struct {
    Arena *arena;
    Arena *scratch;
    Recipes parts;
    Buffer pending; /* bytes that follow the parts */
    uint64_t size;
} Stretch;

static void put(Stretch *out, uint64_t number, size_t size)
{
    append_little_endian(out->scratch, &out->pending, number, size);
    out->size += size;
}

static void put_text(Stretch *out, const char *text)
{
    buffer_append(out->scratch, &out->pending, text, strlen(text));
    out->size += strlen(text);
}

static void flush(Stretch *out)
{
    if (out->pending.count)
        PUSH(out->scratch, out->parts, recipe_literal(out->arena, out->pending.items, out->pending.count));
    out->pending.count = 0;
}

static void put_recipe(Stretch *out, const Recipe *recipe)
{
    flush(out);
    PUSH(out->scratch, out->parts, recipe);
    out->size += recipe_size(recipe);
}

static const Recipe *finish(Stretch *out)
{
    flush(out);
    return recipe_concat(out->arena, out->parts.items, out->parts.count);
}

typedef struct {
    ZipEntry entry;
    const Recipe *lazy_crc; /* stands for entry.crc, unless NULL */
    bool zip64;
} Placed;

static void put_crc(Stretch *out, const Placed *record)
{
    if (record->lazy_crc)
        put_recipe(out, record->lazy_crc);
    else
        put(out, record->entry.crc, 4);
}

/* What the local header and the directory entry have in common, before and after the CRC. */
static void put_kind(Stretch *out, const Placed *record)
{
    put(out, record->zip64 ? VERSION_ZIP64 : VERSION_PLAIN, 2);
    put(out, record->entry.flags, 2);
    put(out, ZIP_STORED, 2);
    put(out, 0, 2); /* time */
    put(out, FIRST_OF_1980, 2);
}

static void put_lengths(Stretch *out, const Placed *record, size_t extra_length)
{
    put(out, record->zip64 ? UINT32_MAX : record->entry.size, 4); /* packed */
    put(out, record->zip64 ? UINT32_MAX : record->entry.size, 4);
    put(out, strlen(record->entry.name), 2);
    put(out, extra_length, 2);
}

static size_t zip64_extra_length(const Placed *record, size_t numbers)
{
    return record->zip64 ? ZIP_EXTRA_SIZE + 8 * numbers : 0;
}

/* Both sizes and, in the directory, the offset. */
static void put_zip64_extra(Stretch *out, const Placed *record, size_t numbers)
{
    if (!record->zip64)
        return;
    put(out, ZIP64_EXTRA, 2);
    put(out, 8 * numbers, 2);
    for (size_t i = 0; i < numbers; i++)
        put(out, i < 2 ? record->entry.size : record->entry.offset, 8);
}

static void put_local_header(Stretch *out, const Placed *record)
{
    size_t extra_length = zip64_extra_length(record, 2) + ZIP_EXTRA_SIZE;
    size_t padding = -(out->size + ZIP_LOCAL_SIZE + strlen(record->entry.name) + extra_length) % ALIGNMENT;
    put(out, ZIP_LOCAL_SIGNATURE, 4);
    put_kind(out, record);
    put(out, record->entry.crc, 4);
    put_lengths(out, record, extra_length + padding);
    put_text(out, record->entry.name);
    put_zip64_extra(out, record, 2);
    put(out, PADDING_EXTRA, 2);
    put(out, padding, 2);
    while (padding--)
        put(out, 'Z', 1);
}

static void put_descriptor(Stretch *out, const Placed *record)
{
    put(out, ZIP_DESCRIPTOR_SIGNATURE, 4);
    put_crc(out, record);
    put(out, record->entry.size, record->zip64 ? 8 : 4); /* packed */
    put(out, record->entry.size, record->zip64 ? 8 : 4);
}

static void put_entry(Stretch *out, const Placed *record)
{
    put(out, ZIP_ENTRY_SIGNATURE, 4);
    put(out, MADE_ON_UNIX | VERSION_ZIP64, 2);
    put_kind(out, record);
    put_crc(out, record);
    put_lengths(out, record, zip64_extra_length(record, 3));
    put(out, 0, 6); /* comment length, disk, internal attributes */
    put(out, (uint64_t)REGULAR_FILE << 16, 4);
    put(out, record->zip64 ? UINT32_MAX : record->entry.offset, 4);
    put_text(out, record->entry.name);
    put_zip64_extra(out, record, 3);
}

static uint64_t at_most(uint64_t number, uint64_t limit)
{
    return number < limit ? number : limit;
}

static void put_zip64_end(Stretch *out, uint64_t count, uint64_t size, uint64_t offset)
{
    put(out, ZIP64_END_SIGNATURE, 4);
    put(out, ZIP64_END_SIZE - 12, 8); /* the length of what follows */
    put(out, MADE_ON_UNIX | VERSION_ZIP64, 2);
    put(out, VERSION_ZIP64, 2);
    put(out, 0, 8);     /* this disk, the directory's disk */
    put(out, count, 8); /* on this disk */
    put(out, count, 8);
    put(out, size, 8);
    put(out, offset, 8);

    put(out, ZIP64_LOCATOR_SIGNATURE, 4);
    put(out, 0, 4); /* the end record's disk */
    put(out, offset + size, 8);
    put(out, 1, 4); /* disks */
}

static void put_end(Stretch *out, uint64_t count, uint64_t size, uint64_t offset)
{
    if (count >= UINT16_MAX || offset + size >= UINT32_MAX)
        put_zip64_end(out, count, size, offset);
    put(out, ZIP_END_SIGNATURE, 4);
    put(out, 0, 4);                          /* this disk, the directory's disk */
    put(out, at_most(count, UINT16_MAX), 2); /* on this disk */
    put(out, at_most(count, UINT16_MAX), 2);
    put(out, at_most(size, UINT32_MAX), 4);
    put(out, at_most(offset, UINT32_MAX), 4);
    put(out, 0, 2); /* comment length */
}

static Placed place(const Stretch *out, const ZipRecord *record)
{
    uint64_t size = recipe_size(record->data);
    Placed placed = {.entry = {.name = record->name, .size = size, .offset = out->size},
                     .zip64 = size >= UINT32_MAX || out->size >= UINT32_MAX};
    if (record->crc == ZIP_CRC_NOW || !size) {
        if (!recipe_known_crc(record->data, &placed.entry.crc))
            refuse("internal error: the CRC of %s is needed before its bytes are read", record->name);
    } else {
        placed.entry.flags = ZIP_HAS_DESCRIPTOR;
        placed.lazy_crc = record->crc == ZIP_CRC_LATER ? recipe_crc(out->arena, record->data) : NULL;
    }
    return placed;
}

static Placed put_record(Stretch *out, const ZipRecord *record)
{
    Placed placed = place(out, record);
    put_local_header(out, &placed);
    put_recipe(out, record->data);
    if (placed.entry.flags & ZIP_HAS_DESCRIPTOR)
        put_descriptor(out, &placed);
    return placed;
}

static void put_directory(Stretch *out, const Placed *records, size_t count)
{
    Stretch directory = {.arena = out->arena, .scratch = out->scratch};
    Recipes crcs = {0};
    RESERVE(out->arena, crcs, count);
    RESERVE(out->scratch, directory.parts, 2 * count + 1);
    for (size_t i = 0; i < count; i++) {
        put_entry(&directory, &records[i]);
        if (records[i].lazy_crc)
            PUSH(out->arena, crcs, records[i].lazy_crc);
    }
    uint64_t offset = out->size;
    const Recipe *entries = finish(&directory);
    put_recipe(out, crcs.count ? recipe_directory(out->arena, entries, crcs.items, crcs.count) : entries);
    put_end(out, count, directory.size, offset);
}

const Recipe *zip_write(Arena *arena, const ZipRecord *records, size_t count, const ZipRecord *other,
                        uint64_t *first_size)
{
    Stretch archive = {.arena = arena, .scratch = arena_child(arena)};
    Placed *placed = NEW_ARRAY(archive.scratch, Placed, count);
    RESERVE(archive.scratch, archive.parts, 4 * count + 4);
    for (size_t i = 0; i < count; i++)
        placed[i] = put_record(&archive, &records[i]);
    put_directory(&archive, placed, count);
    *first_size = archive.size;
    if (other) {
        placed[0] = put_record(&archive, other);
        put_directory(&archive, placed, count);
    }
    const Recipe *whole = finish(&archive);
    arena_clear(archive.scratch);
    return whole;
}

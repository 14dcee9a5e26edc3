#include <inttypes.h>

#include "reshard/format/bytes.h"
#include "reshard/format/diagnose.h"
#include "reshard/format/limits.h"
#include "reshard/format/zip.h"

typedef struct {
    uint64_t count;
    uint64_t size;
    uint64_t offset;
} Directory;

static bool fits(uint64_t offset, uint64_t size, uint64_t limit)
{
    return offset <= limit && size <= limit - offset;
}

/* Looks for the end record among the last `reach` bytes: a comment of up to 64 KiB may follow it. */
static bool find_end(Arena *arena, const Zip *zip, uint64_t reach, uint64_t *offset)
{
    uint64_t size = recipe_size(zip->file);
    reach = reach < size ? reach : size;
    uint8_t *tail = arena_alloc(arena, reach, 1);
    recipe_fetch(zip->file, size - reach, reach, tail);
    for (uint64_t back = ZIP_END_SIZE; back <= reach; back++) {
        const uint8_t *end = tail + reach - back;
        if (little_endian(end, 4) == ZIP_END_SIGNATURE && little_endian(end + 20, 2) <= back - ZIP_END_SIZE) {
            *offset = size - back;
            return true;
        }
    }
    return false;
}

/*  end:            0 signature   10 count:2   12 size:4   16 offset:4   20 comment length:2
 *  zip64 locator:  0 signature    8 offset of the zip64 end:8
 *  zip64 end:      0 signature   32 count:8   40 size:8   48 offset:8
 */
static Directory read_end(const Zip *zip, uint64_t offset)
{
    uint8_t locator[ZIP64_LOCATOR_SIZE] = {0}, end[ZIP64_END_SIZE];
    if (offset >= sizeof locator)
        recipe_fetch(zip->file, offset - sizeof locator, sizeof locator, locator);
    if (little_endian(locator, 4) != ZIP64_LOCATOR_SIGNATURE) {
        recipe_fetch(zip->file, offset, ZIP_END_SIZE, end);
        return (Directory){little_endian(end + 10, 2), little_endian(end + 12, 4),
                           little_endian(end + 16, 4)};
    }
    uint64_t place = little_endian(locator + 8, 8);
    bool inside = fits(place, sizeof end, offset);
    if (inside)
        recipe_fetch(zip->file, place, sizeof end, end);
    if (!inside || little_endian(end, 4) != ZIP64_END_SIGNATURE)
        refuse_damaged(zip->name, "its zip64 end record is not where it should be");
    return (Directory){little_endian(end + 32, 8), little_endian(end + 40, 8), little_endian(end + 48, 8)};
}

static Directory find_directory(Arena *arena, const Zip *zip)
{
    uint64_t end;
    if (!find_end(arena, zip, ZIP_END_SIZE, &end) && !find_end(arena, zip, ZIP_END_SIZE + UINT16_MAX, &end))
        refuse_cut_off(zip->name,
                       "its %" PRIu64 " bytes start like a zip archive, but lack the directory at the end",
                       recipe_size(zip->file));
    Directory directory = read_end(zip, end);
    if (!fits(directory.offset, directory.size, end) || directory.count > directory.size / ZIP_ENTRY_SIZE)
        refuse_damaged(zip->name, "its zip directory does not fit in the file");
    if (directory.count > MAX_ZIP_RECORDS)
        refuse_over_limit(zip->name, MAX_ZIP_RECORDS, "zip records");
    if (directory.size > MAX_ZIP_DIRECTORY_BYTES)
        refuse_over_limit(zip->name, MAX_ZIP_DIRECTORY_BYTES, "bytes of zip directory");
    return directory;
}

/* The zip64 extra field holds, in this order, only the numbers that overflowed in the entry. */
static void widen(ZipEntry *entry, const uint8_t *field, size_t size)
{
    uint64_t *numbers[] = {&entry->size, &entry->packed_size, &entry->offset};
    for (size_t i = 0, used = 0; i < COUNT_OF(numbers) && used + 8 <= size; i++) {
        if (*numbers[i] == UINT32_MAX) {
            *numbers[i] = little_endian(field + used, 8);
            used += 8;
        }
    }
}

/* Each extra field is  0 id:2   2 length:2   4 data. */
static void read_extras(ZipEntry *entry, const uint8_t *extras, size_t size)
{
    for (size_t at = 0, length; at + ZIP_EXTRA_SIZE <= size; at += ZIP_EXTRA_SIZE + length) {
        length = little_endian(extras + at + 2, 2);
        if (little_endian(extras + at, 2) == ZIP64_EXTRA && fits(at + ZIP_EXTRA_SIZE, length, size))
            widen(entry, extras + at + ZIP_EXTRA_SIZE, length);
    }
}

/*   0 signature    8 flags:2   10 method:2   16 crc:4   20 packed size:4   24 size:4
 *  28 name length:2   30 extra length:2   32 comment length:2   42 offset:4   46 name, extra, comment
 *
 * Returns the entry's length.
 */
static size_t read_entry(Arena *arena, Zip *zip, const uint8_t *bytes, size_t left)
{
    if (left < ZIP_ENTRY_SIZE || little_endian(bytes, 4) != ZIP_ENTRY_SIGNATURE)
        refuse_damaged(zip->name, "its zip directory breaks off after %zu entries", zip->entries.count);
    size_t name_length = little_endian(bytes + 28, 2);
    size_t extra_length = little_endian(bytes + 30, 2);
    size_t length = ZIP_ENTRY_SIZE + name_length + extra_length + little_endian(bytes + 32, 2);
    if (length > left)
        refuse_damaged(zip->name, "an entry runs past the end of its zip directory");
    ZipEntry entry = {
        .name = arena_copy(arena, bytes + ZIP_ENTRY_SIZE, name_length),
        .flags = (uint16_t)little_endian(bytes + 8, 2),
        .method = (uint16_t)little_endian(bytes + 10, 2),
        .crc = (uint32_t)little_endian(bytes + 16, 4),
        .packed_size = little_endian(bytes + 20, 4),
        .size = little_endian(bytes + 24, 4),
        .offset = little_endian(bytes + 42, 4),
    };
    read_extras(&entry, bytes + ZIP_ENTRY_SIZE + name_length, extra_length);
    PUSH(arena, zip->entries, entry);
    return length;
}

Zip zip_open(Arena *arena, const Recipe *file, const char *name)
{
    Zip zip = {.arena = arena, .file = file, .name = name};
    Directory directory = find_directory(arena, &zip);
    uint8_t *bytes = arena_alloc(arena, directory.size, 1);
    recipe_fetch(file, directory.offset, directory.size, bytes);
    for (size_t used = 0; zip.entries.count < directory.count;)
        used += read_entry(arena, &zip, bytes + used, directory.size - used);

    uint64_t packed = 0;
    FOR_EACH(entry, zip.entries) {
        /* Records that share bytes could make a small archive stand for any amount of data. */
        if (!fits(packed, entry->packed_size, directory.offset))
            refuse_damaged(name, "its records claim more bytes than it has");
        packed += entry->packed_size;
        if (zip_find(&zip, entry->name))
            refuse_damaged(name, "it has two records named %s", entry->name);
        map_set(arena, &zip.by_name, entry->name, entry);
        if (fits(entry->offset, ZIP_LOCAL_SIZE, directory.offset))
            recipe_expect(file, entry->offset, ZIP_LOCAL_SIZE);
    }
    return zip;
}

const ZipEntry *zip_find(const Zip *zip, const char *name)
{
    return map_get(&zip->by_name, name);
}

/*  0 signature   26 name length:2   28 extra length:2   30 name, extra, data
 *
 * torch leaves the sizes here at zero, and pads this extra but not the directory's.
 */
static uint64_t data_offset(const Zip *zip, const ZipEntry *entry)
{
    uint64_t file_size = recipe_size(zip->file);
    uint8_t header[ZIP_LOCAL_SIZE] = {0};
    if (fits(entry->offset, sizeof header, file_size))
        recipe_fetch(zip->file, entry->offset, sizeof header, header);
    uint64_t name_length = little_endian(header + 26, 2);
    uint64_t offset = entry->offset + sizeof header + name_length + little_endian(header + 28, 2);
    if (little_endian(header, 4) != ZIP_LOCAL_SIGNATURE || name_length != strlen(entry->name) ||
        !fits(offset, entry->packed_size, file_size))
        refuse_damaged(zip->name, "record %s is not where the zip directory says", entry->name);
    return offset;
}

const Recipe *zip_content(Arena *arena, const Zip *zip, const ZipEntry *entry)
{
    bool deflated = entry->method == ZIP_DEFLATED;
    if (entry->flags & ZIP_ENCRYPTED || (entry->method != ZIP_STORED && !deflated))
        refuse("%s has record %s encrypted, or compressed in a way that torch cannot read either; unpack the "
               "archive and pack it again with `zip -r -0`",
               zip->name, entry->name);
    if (deflated ? entry->size / MAX_INFLATION > entry->packed_size : entry->size != entry->packed_size)
        refuse_damaged(zip->name, "record %s cannot give %" PRIu64 " bytes from %" PRIu64, entry->name,
                       entry->size, entry->packed_size);

    const Recipe *bytes = recipe_slice(arena, zip->file, data_offset(zip, entry), entry->packed_size);
    if (deflated)
        bytes = recipe_inflate(arena, bytes, entry->size, entry->crc,
                               arena_printf(zip->arena, "record %s of %s", entry->name, zip->name));
    return recipe_record(arena, bytes, entry->crc, entry->name, zip->name);
}

const Recipe *zip_records(Arena *arena, const Zip *zip)
{
    VECTOR(const Recipe *) parts = {0}, others = {0};
    uint64_t end = 0;
    FOR_EACH(entry, zip->entries) {
        const Recipe *content = zip_content(arena, zip, entry);
        uint64_t offset = data_offset(zip, entry);
        if (entry->method != ZIP_STORED || offset < end) {
            PUSH(zip->arena, others, content);
            continue;
        }
        PUSH(zip->arena, parts, recipe_slice(arena, zip->file, end, offset - end));
        PUSH(zip->arena, parts, content);
        end = offset + entry->size;
    }
    PUSH(zip->arena, parts, recipe_slice(arena, zip->file, end, recipe_size(zip->file) - end));
    PUSH(zip->arena, parts, recipe_concat(arena, others.items, others.count));
    return recipe_concat(arena, parts.items, parts.count);
}

const char *zip_first_name(Arena *arena, const Recipe *file)
{
    uint8_t header[ZIP_LOCAL_SIZE] = {0};
    if (recipe_size(file) >= sizeof header)
        recipe_fetch(file, 0, sizeof header, header);
    uint64_t length = little_endian(header + 26, 2);
    if (!fits(sizeof header, length, recipe_size(file)))
        return "";
    return recipe_load(arena, recipe_slice(arena, file, sizeof header, length));
}

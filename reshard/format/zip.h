/* Zip archives, as far as torch uses them and re-packing tools change them.
 *
 *   local header, data, [descriptor]    for each record
 *   directory entry                     for each record
 *   [zip64 end, zip64 locator], end
 */
#pragma once

#include "reshard/base/map.h"
#include "reshard/recipe/recipe.h"

enum {
    ZIP_LOCAL_SIGNATURE = 0x04034b50,
    ZIP_DESCRIPTOR_SIGNATURE = 0x08074b50,
    ZIP_ENTRY_SIGNATURE = 0x02014b50,
    ZIP64_END_SIGNATURE = 0x06064b50,
    ZIP64_LOCATOR_SIGNATURE = 0x07064b50,
    ZIP_END_SIGNATURE = 0x06054b50,
};

/* Sizes of the fixed parts. */
enum {
    ZIP_LOCAL_SIZE = 30,
    ZIP_ENTRY_SIZE = 46,
    ZIP64_END_SIZE = 56,
    ZIP64_LOCATOR_SIZE = 20,
    ZIP_END_SIZE = 22,
    ZIP_EXTRA_SIZE = 4,
};

enum { ZIP_STORED = 0, ZIP_DEFLATED = 8 };
enum { ZIP_ENCRYPTED = 1 << 0, ZIP_HAS_DESCRIPTOR = 1 << 3 };
enum { ZIP64_EXTRA = 1 };

typedef struct {
    const char *name;
    uint64_t size;
    uint64_t packed_size;
    uint64_t offset; /* of the local header */
    uint32_t crc;
    uint16_t method;
    uint16_t flags;
} ZipEntry;

typedef struct {
    Arena *arena;
    const Recipe *file;
    const char *name;
    VECTOR(ZipEntry) entries;
    Map by_name;
} Zip;

/* Reads the directory of the archive that fills `file`. `name` is for messages. */
Zip zip_open(Arena *arena, const Recipe *file, const char *name);

/* Returns NULL if there is no such record. */
const ZipEntry *zip_find(const Zip *zip, const char *name);

/* The record's content, as a recipe_record() that outlasts `zip`, but not its name. Reads its local header.
 */
const Recipe *zip_content(Arena *arena, const Zip *zip, const ZipEntry *entry);

/* For an audit: the file, with each stored record as a recipe_record() in its place, and then the content of
 * the other records. Reads every local header. */
const Recipe *zip_records(Arena *arena, const Zip *zip);

/* The name in the local header that `file` starts with; "" if it is cut off. */
const char *zip_first_name(Arena *arena, const Recipe *file);

typedef enum {
    ZIP_CRC_NOW,   /* for literal bytes: in the local header */
    ZIP_CRC_LATER, /* worked out when read: in a descriptor, so that a copy meets it just after the data */
    ZIP_CRC_ZERO,  /* the same layout, with zeros for it */
} ZipCrc;

typedef struct {
    const char *name;
    const Recipe *data;
    ZipCrc crc;
} ZipRecord;

/* Stores the records in order, each one's data at a multiple of 64 bytes, and gives that archive's size.
 * Unless `other` is NULL more follows, and all the bytes are a second archive, in which `other` stands for
 * the first record:
 *
 *     record 0, record 1 ..., directory, end  |  other, directory, end
 */
const Recipe *zip_write(Arena *arena, const ZipRecord *records, size_t count, const ZipRecord *other,
                        uint64_t *first_size);

/* The records of a torch.save archive, all in one folder: data.pkl, byteorder, version and data/<key>. */
#include "reshard/format/torch.h"

#include <inttypes.h>

#include "reshard/format/diagnose.h"
#include "reshard/format/legacy.h"
#include "reshard/format/limits.h"
#include "reshard/format/pickle.h"
#include "reshard/format/storage_id.h"
#include "reshard/format/zip.h"

typedef struct {
    Arena *arena;
    Arena *scratch;
    Zip zip;
    const char *folder;
    Map storages; /* by key */
} Archive;

static const char *find_folder(const Archive *archive)
{
    for (size_t i = 0; i < archive->zip.entries.count; i++) {
        const char *name = archive->zip.entries.items[i].name;
        size_t length = strcspn(name, "/");
        if (length <= MAX_NAME_BYTES && !strcmp(name + length, "/data.pkl"))
            return arena_copy(archive->scratch, name, length);
    }
    refuse(
        "%s is a zip archive, but not one from torch.save: no folder in it has a data.pkl; if it holds the "
        "checkpoint's files, unpack it",
        archive->zip.name);
}

static const ZipEntry *find_record(const Archive *archive, const char *prefix, const char *name)
{
    return zip_find(&archive->zip, arena_printf(archive->scratch, "%s/%s%s", archive->folder, prefix, name));
}

static const char *load_record(const Archive *archive, const ZipEntry *entry)
{
    return recipe_load(archive->scratch, zip_content(archive->scratch, &archive->zip, entry));
}

static void check_byte_order(const Archive *archive)
{
    const ZipEntry *entry = find_record(archive, "", "byteorder");
    if (!entry)
        return;
    const char *order = entry->size <= strlen("little") ? load_record(archive, entry) : "";
    if (!strcmp(order, "big"))
        refuse(
            "%s holds big-endian data; load it with torch.load and save it again on a little-endian machine",
            archive->zip.name);
    if (strcmp(order, "little") != 0)
        refuse_damaged(archive->zip.name, "record %s names no byte order", entry->name);
}

static Object *resolve(void *context, const Object *persistent_id)
{
    Archive *archive = context;
    const char *name = archive->zip.name;
    StorageId id = storage_id_read(persistent_id, name);
    if (id.view)
        refuse_damaged(name, "storage %s is a view, which only the format before torch 1.6 has", id.key);
    Object *storage = map_get(&archive->storages, id.key);
    if (storage)
        return storage_seen_again(archive->arena, &id, storage);

    const ZipEntry *entry = find_record(archive, "data/", id.key);
    if (!entry)
        refuse_damaged(name, "record %s/data/%s is missing", archive->folder, id.key);
    if (entry->size != id.size)
        refuse_damaged(name, "record %s has %" PRIu64 " bytes, where its storage takes %" PRIu64, entry->name,
                       entry->size, id.size);
    storage = storage_from_id(archive->arena, &id, zip_content(archive->arena, &archive->zip, entry));
    map_set(archive->scratch, &archive->storages, id.key, storage);
    return storage;
}

static Document archive_read(Arena *arena, const Recipe *file, const char *name)
{
    Archive archive = {.arena = arena, .scratch = arena_child(arena)};
    archive.zip = zip_open(archive.scratch, file, name);
    archive.folder = find_folder(&archive);
    if (find_record(&archive, "", "constants.pkl"))
        refuse("%s is a TorchScript program, not a checkpoint; save torch.jit.load(...).state_dict() with "
               "torch.save",
               name);
    check_byte_order(&archive);

    const ZipEntry *pickle = find_record(&archive, "", "data.pkl");
    if (pickle->size > MAX_PICKLE_BYTES)
        refuse_over_limit(name, MAX_PICKLE_BYTES, "bytes of pickled data beside its tensors");
    Cursor input = cursor_from_memory(load_record(&archive, pickle), pickle->size, name);
    Document document = pickle_parse(arena, &input, resolve, &archive);
    arena_clear(archive.scratch);
    return document;
}

Document torch_read(Arena *arena, const Recipe *file, const char *name)
{
    Format format = format_of(file);
    if (format == FORMAT_ZIP)
        return archive_read(arena, file, name);
    if (format == FORMAT_LEGACY)
        return legacy_read(arena, file, name);
    refuse_foreign(file, name, "torch.save");
}

static ZipRecord small_record(Arena *arena, const char *name, const char *bytes, size_t size)
{
    return (ZipRecord){name, recipe_literal(arena, bytes, size), ZIP_CRC_NOW};
}

/* There is no .format_version record: it would let torch compute offsets as if its own writer had been used.
 */
const Recipe *torch_write(Arena *arena, Document document, bool crc)
{
    Arena *scratch = arena_child(arena);
    Pickle pickle = pickle_write(scratch, document);
    VECTOR(ZipRecord) records = {0};
    PUSH(scratch, records, small_record(arena, "archive/data.pkl", pickle.bytes.items, pickle.bytes.count));
    PUSH(scratch, records, small_record(arena, "archive/byteorder", "little", strlen("little")));
    PUSH(scratch, records, small_record(arena, "archive/version", "3\n", strlen("3\n")));
    for (size_t key = 0; key < pickle.storages.count; key++) {
        const char *name = arena_printf(scratch, "archive/data/%zu", key);
        const Recipe *data = recipe_cached(arena, pickle.storages.items[key]->data);
        PUSH(scratch, records, (ZipRecord){name, data, crc ? ZIP_CRC_LATER : ZIP_CRC_ZERO});
    }
    const Recipe *archive = zip_write(arena, records.items, records.count);
    arena_clear(scratch);
    return archive;
}

/* The records of a torch.save archive, all in one folder: data.pkl, byteorder, version and data/<key>. */
#include "reshard/format/torch.h"

#include <errno.h>
#include <inttypes.h>

#include "reshard/format/diagnose.h"
#include "reshard/format/legacy.h"
#include "reshard/format/limits.h"
#include "reshard/format/pickle/pickle.h"
#include "reshard/format/storage_id.h"
#include "reshard/format/zip.h"

typedef struct {
    Arena *arena;
    Arena *scratch;
    Zip zip;
    const char *folder;
    Map storages; /* by key */
} Archive;

/* The folder of the record, if that is a data.pkl; else NULL. */
static const char *pickle_folder(Arena *arena, const char *record)
{
    size_t length = strcspn(record, "/");
    bool is_pickle = length <= MAX_NAME_BYTES && !strcmp(record + length, "/data.pkl");
    return is_pickle ? arena_copy(arena, record, length) : NULL;
}

static Archive archive_new(Arena *arena, const Recipe *file, const char *name)
{
    return (Archive){arena, arena_child(arena), .zip = {.file = file, .name = arena_strdup(arena, name)}};
}

static void open_archive(void *argument)
{
    Archive *archive = argument;
    archive->zip = zip_open(archive->scratch, archive->zip.file, archive->zip.name);
    for (size_t i = 0; i < archive->zip.entries.count && !archive->folder; i++)
        archive->folder = pickle_folder(archive->scratch, archive->zip.entries.items[i].name);
}

static const ZipEntry *find_record(const Archive *archive, const char *prefix, const char *name)
{
    return zip_find(&archive->zip, arena_printf(archive->scratch, "%s/%s%s", archive->folder, prefix, name));
}

static bool is_program(const Archive *archive)
{
    return find_record(archive, "", "constants.pkl") != NULL;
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

static Graph archive_read(Arena *arena, Arena *of_objects, Interner *interner, const Recipe *file,
                          const char *name)
{
    Archive archive = archive_new(arena, file, name);
    open_archive(&archive);
    if (!archive.folder)
        refuse(
            "%s is a zip archive, but not one from torch.save: no folder in it has a data.pkl; if it holds "
            "the checkpoint's files, unpack it",
            name);
    if (is_program(&archive))
        refuse("%s is a TorchScript program, not a checkpoint; save torch.jit.load(...).state_dict() with "
               "torch.save",
               name);
    check_byte_order(&archive);

    const ZipEntry *pickle = find_record(&archive, "", "data.pkl");
    if (pickle->size > MAX_PICKLE_BYTES)
        refuse_over_limit(name, MAX_PICKLE_BYTES, "bytes of pickled data beside its tensors");
    Cursor input = cursor_from_memory(load_record(&archive, pickle), pickle->size, name);
    Graph graph = pickle_parse(of_objects, &input, resolve, &archive, interner);
    arena_clear(archive.scratch);
    return graph;
}

static Graph read_any(Arena *arena, Arena *of_objects, Interner *interner, const Recipe *file,
                      const char *name)
{
    Format format = format_of(file);
    if (format == FORMAT_ZIP)
        return archive_read(arena, of_objects, interner, file, name);
    if (format == FORMAT_LEGACY)
        return legacy_read(arena, file, name);
    refuse_foreign(file, name, "torch.save");
}

Graph torch_read(Arena *arena, const Recipe *file, const char *name)
{
    return read_any(arena, arena, NULL, file, name);
}

Graph torch_read_interned(Arena *arena, Interner *interner, const Recipe *file, const char *name)
{
    return read_any(arena, arena, interner, file, name);
}

Graph torch_read_storages(Arena *arena, Arena *scratch, const Recipe *file, const char *name)
{
    return read_any(arena, scratch, NULL, file, name);
}

void torch_expect(Arena *arena, const Recipe *file)
{
    if (format_of(file) != FORMAT_ZIP)
        return;
    Zip zip = zip_open(arena, file, "");
    FOR_EACH(entry, zip.entries)
        if (pickle_folder(arena, entry->name))
            recipe_expect(file, entry->offset, entry->packed_size);
}

TorchRecords torch_records(Arena *arena, const Recipe *file, const char *name)
{
    TorchRecords records = {0};
    if (format_of(file) != FORMAT_ZIP)
        return records;
    Archive archive = archive_new(arena, file, name);
    Error error;
    bool is_open = attempt(open_archive, &archive, &error);
    /* torch writes data.pkl first, which identifies its archive even if the directory is lost. */
    if (!is_open &&
        (error.code == ENOMEM || pickle_folder(archive.scratch, zip_first_name(archive.scratch, file))))
        refuse_with(&error);
    if (is_open && archive.folder)
        records = (TorchRecords){zip_records(arena, &archive.zip), is_program(&archive)};
    arena_clear(archive.scratch);
    return records;
}

static ZipRecord small_record(Arena *arena, const char *name, const char *bytes, size_t size)
{
    return (ZipRecord){name, recipe_literal(arena, bytes, size), ZIP_CRC_NOW};
}

/* Appends its storages. What pickling takes is freed before the archive
 * is laid out. */
static ZipRecord pickle_record(Arena *arena, Arena *scratch, Graph graph, Objects *storages)
{
    Arena *pickling = arena_child(scratch);
    Pickle pickle = pickle_write(pickling, graph);
    RESERVE(scratch, *storages, pickle.storages.count);
    FOR_EACH(storage, pickle.storages)
        PUSH(scratch, *storages, *storage);
    ZipRecord record = small_record(arena, "archive/data.pkl", pickle.bytes.items, pickle.bytes.count);
    arena_clear(pickling);
    return record;
}

/* There is no .format_version record: it would let torch compute offsets as if its own writer had been used.
 */
const Recipe *torch_write_twice(Arena *arena, Graph graph, Object *other, bool crc, uint64_t *first_size)
{
    Arena *scratch = arena_child(arena);
    Objects storages = {0};
    ZipRecord pickle = pickle_record(arena, scratch, graph, &storages);
    VECTOR(ZipRecord) records = {0};
    RESERVE(scratch, records, storages.count + 3);
    PUSH(scratch, records, pickle);
    PUSH(scratch, records, small_record(arena, "archive/byteorder", "little", strlen("little")));
    PUSH(scratch, records, small_record(arena, "archive/version", "3\n", strlen("3\n")));
    for (size_t key = 0; key < storages.count; key++) {
        const char *name = arena_printf(scratch, "archive/data/%zu", key);
        const Recipe *data = recipe_cached(arena, storages.items[key]->data);
        PUSH(scratch, records, (ZipRecord){name, data, crc ? ZIP_CRC_LATER : ZIP_CRC_ZERO});
    }
    ZipRecord second;
    if (other)
        second = pickle_record(arena, scratch, (Graph){other, graph.protocol}, &storages);
    const Recipe *archive =
        zip_write(arena, records.items, records.count, other ? &second : NULL, first_size);
    arena_clear(scratch);
    return archive;
}

const Recipe *torch_write(Arena *arena, Graph graph, bool crc)
{
    uint64_t size;
    return torch_write_twice(arena, graph, NULL, crc, &size);
}

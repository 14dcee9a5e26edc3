#include "reshard/format/dcp.h"

#include <inttypes.h>

#include "reshard/format/diagnose.h"
#include "reshard/format/limits.h"
#include "reshard/format/pickle/opcode.h"
#include "reshard/format/pickle/pickle.h"
#include "reshard/format/tensor.h"

enum { MAX_PATH_STEPS = 32 };

typedef struct {
    Arena *arena;
    Arena *scratch;
    const char *name;
    Map ranges; /* a _StorageInfo by RangeKey; taken out when used */
    Map texts;  /* the copy of each name, by its content */
} Parser;

typedef struct {
    const char *entry; /* interned */
    Shape start;
} RangeKey;

static const char *intern(Parser *parser, const Object *object, const char *what)
{
    const char *text = object_text(object);
    if (!text || object->size > MAX_NAME_BYTES || strlen(text) != object->size)
        refuse_damaged(parser->name, "%s is not a string of at most %d bytes", what, MAX_NAME_BYTES);
    void **copy = map_place(parser->scratch, &parser->texts, text, object->size);
    if (!*copy)
        *copy = arena_strdup(parser->arena, text);
    return *copy;
}

static Shape read_shape(const Parser *parser, const Object *holder, const char *key, const char *entry)
{
    Shape shape;
    if (!object_shape(object_get(holder, key), &shape))
        refuse_damaged(parser->name, "the `%s` of %s is not a list of at most %d sizes", key, entry,
                       MAX_AXES);
    return shape;
}

static const Object *read_mapping(const Parser *parser, const Object *metadata, const char *key)
{
    const Object *mapping = object_get(metadata, key);
    if (!object_is_mapping(mapping))
        refuse("%s has no %s, so torch.distributed.checkpoint.save did not write it; restore that file",
               parser->name, key);
    return mapping;
}

/* ---- Where chunks are stored ---- */

static void **range_place(Parser *parser, const char *entry, const Shape *start)
{
    RangeKey key = {entry, *start};
    size_t size = offsetof(RangeKey, start.size) + (size_t)start->axes * sizeof(int64_t);
    return map_place(parser->scratch, &parser->ranges, &key, size);
}

static void index_ranges(Parser *parser, const Object *storage_data)
{
    FOR_EACH(member, storage_data->members) {
        const char *entry = intern(parser, object_get(member->key, "fqn"), "the name of a stored chunk");
        Shape start = {0};
        if (!object_is_none(object_get(member->key, "offset")))
            start = read_shape(parser, member->key, "offset", entry);
        *range_place(parser, entry, &start) = member->value;
    }
}

static bool leaves_folder(const char *path)
{
    for (const char *step = path; *step; step += strspn(step, "/")) {
        size_t length = strcspn(step, "/");
        if (!length || (length == 2 && !strncmp(step, "..", 2)))
            return true;
        step += length;
    }
    return !*path;
}

static uint64_t read_count(const Parser *parser, const Object *range, const char *key, const char *entry)
{
    int64_t count;
    if (!object_integer(object_get(range, key), &count) || count < 0)
        refuse_damaged(parser->name, "the %s of a chunk of %s is not a number of bytes", key, entry);
    return (uint64_t)count;
}

static DcpChunk locate_chunk(Parser *parser, const char *entry, const Shape *start)
{
    void **place = range_place(parser, entry, start);
    const Object *range = *place;
    if (!range)
        refuse_damaged(parser->name, "the chunk of %s at %s is stored nowhere, or is listed twice", entry,
                       shape_text(parser->scratch, start));
    *place = NULL;

    DcpChunk chunk = {.file = intern(parser, object_get(range, "relative_path"), "the name of a file"),
                      .offset = read_count(parser, range, "offset", entry),
                      .length = read_count(parser, range, "length", entry)};
    if (leaves_folder(chunk.file))
        refuse(
            "%s puts %s in \"%s\", which is no file inside its folder; restore the .metadata that was saved "
            "with these files",
            parser->name, entry, chunk.file);
    const Object *encoding = object_at(object_get(range, "transform_descriptors"), 0);
    if (encoding)
        chunk.encoding = intern(parser, encoding, "the name of an encoding");
    return chunk;
}

/* ---- Entries ---- */

static const int64_t *copy_sizes(const Parser *parser, const Shape *shape)
{
    return arena_copy(parser->arena, shape->size, (size_t)shape->axes * sizeof(int64_t));
}

Shape dcp_chunk_shape(const DcpEntry *entry, const DcpChunk *chunk)
{
    Shape shape = {.axes = entry->shape.axes};
    memcpy(shape.size, chunk->size, (size_t)shape.axes * sizeof(int64_t));
    return shape;
}

const char *dcp_chunk_name(Arena *arena, const char *file, const char *entry, uint64_t offset)
{
    return arena_printf(arena, "%s (%s, at byte %" PRIu64 ")", file, entry, offset);
}

static void read_chunk(Parser *parser, DcpEntry *entry, const Object *described)
{
    Shape start = read_shape(parser, described, "offsets", entry->name);
    Shape size = read_shape(parser, described, "sizes", entry->name);
    if (start.axes != entry->shape.axes || size.axes != entry->shape.axes || !shape_is_possible(&size))
        refuse_damaged(parser->name, "%s %s cannot have a chunk %s at %s", entry->name,
                       shape_text(parser->scratch, &entry->shape), shape_text(parser->scratch, &size),
                       shape_text(parser->scratch, &start));
    if (!shape_elements(&size))
        return;
    DcpChunk chunk = locate_chunk(parser, entry->name, &start);
    chunk.start = copy_sizes(parser, &start);
    chunk.size = copy_sizes(parser, &size);
    PUSH(parser->arena, entry->chunks, chunk);
}

/* TensorProperties is pickled as a tuple that starts with the type. */
static const DType *read_dtype(const Parser *parser, const Object *properties, const char *entry)
{
    const Object *type = object_get(properties, "dtype");
    if (!type && object_is_instance(properties, "TensorProperties"))
        type = object_at(properties->state, 0);
    if (!type || type->kind != OBJECT_GLOBAL)
        refuse_damaged(parser->name, "%s has no type", entry);
    if (!dtype_named(type->name))
        refuse("%s: %s has the type %s, which ckptfs does not know; save it in another", parser->name, entry,
               type->name);
    return dtype_named(type->name);
}

static void read_tensor(Parser *parser, DcpEntry *entry, const Object *described)
{
    entry->dtype = read_dtype(parser, object_get(described, "properties"), entry->name);
    entry->shape = read_shape(parser, described, "size", entry->name);
    const Object *chunks = object_get(described, "chunks");
    if (!object_is_sequence(chunks) || !shape_is_possible(&entry->shape))
        refuse_damaged(parser->name, "%s has no chunks, or a size that no tensor can have", entry->name);
    RESERVE(parser->arena, entry->chunks, chunks->items.count);
    FOR_EACH(chunk, chunks->items)
        read_chunk(parser, entry, *chunk);
}

static void read_path(Parser *parser, DcpEntry *entry, const Object *path)
{
    Arena *arena = parser->arena;
    if (!object_is_sequence(path) || !path->items.count) {
        PUSH(arena, entry->path, object_string(arena, entry->name));
        return;
    }
    if (path->items.count > MAX_PATH_STEPS)
        refuse_over_limit(parser->name, MAX_PATH_STEPS, "levels of nested dicts");
    FOR_EACH(step, path->items) {
        bool is_index = (*step)->kind == OBJECT_INT && (*step)->integer >= 0 && entry->path.count;
        PUSH(arena, entry->path,
             is_index ? object_int(arena, (*step)->integer)
                      : object_string(arena, intern(parser, *step, "a key of the state dict")));
    }
}

static DcpEntry read_entry(Parser *parser, const Member *member, const Object *paths)
{
    DcpEntry entry = {.name = intern(parser, member->key, "the name of an entry")};
    read_path(parser, &entry, object_find(paths, member->key));
    if (object_is_instance(member->value, "BytesStorageMetadata"))
        PUSH(parser->arena, entry.chunks, locate_chunk(parser, entry.name, &(Shape){0}));
    else
        read_tensor(parser, &entry, member->value);
    return entry;
}

DcpEntries dcp_read_metadata(Arena *arena, const Recipe *file, const char *name)
{
    Parser parser = {.arena = arena, .scratch = arena_child(arena), .name = name};
    uint8_t first = 0;
    if (recipe_size(file))
        recipe_fetch(file, 0, 1, &first);
    if (first != OP_PROTO)
        refuse_foreign(file, name, "distributed checkpoint's metadata");
    Cursor input = cursor_from_file(parser.scratch, file, name);
    const Object *metadata = pickle_glance(parser.scratch, &input);

    const Object *described = read_mapping(&parser, metadata, "state_dict_metadata");
    index_ranges(&parser, read_mapping(&parser, metadata, "storage_data"));
    DcpEntries entries = {0};
    FOR_EACH(member, described->members)
        PUSH(arena, entries, read_entry(&parser, member, object_get(metadata, "planner_data")));
    arena_clear(parser.scratch);
    return entries;
}

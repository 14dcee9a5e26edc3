/*  0  the header's length N, in 8 bytes
 *  8  N bytes of JSON: {"name": {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]}, ...}
 *     the tensors, with no gap or overlap; offsets count from here
 *
 * A shape counts values, so F4's last axis is twice as long as that of torch's tensor of pairs.
 */
#include "reshard/format/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>

#include "reshard/format/bytes.h"
#include "reshard/format/diagnose.h"
#include "reshard/format/limits.h"
#include "reshard/format/tensor.h"
#include "reshard/format/text/json.h"
#include "reshard/format/utf8.h"

enum { LENGTH_SIZE = 8, WIDEST_ITEM = 8 };

static const char METADATA[] = "__metadata__";

typedef struct {
    const char *name;
    const DType *dtype;
    Shape shape;
    int64_t begin;
    int64_t end;
    size_t position; /* in the header */
} Entry;

static bool pack_last_axis(Shape *shape, int packing)
{
    if (!shape->axes || shape->size[shape->axes - 1] % packing)
        return packing == 1;
    shape->size[shape->axes - 1] /= packing;
    return true;
}

static Entry read_entry(const Member *member, size_t position, const char *name)
{
    Entry entry = {.name = member->key->bytes, .position = position};
    const char *code = object_text(object_get(member->value, "dtype"));
    const Object *offsets = object_get(member->value, "data_offsets");
    const Object *shape = object_get(member->value, "shape");
    if (object_is_sequence(shape) && shape->items.count > MAX_AXES)
        refuse_over_limit(name, MAX_AXES, "axes in one tensor");
    if (!code || !object_shape(shape, &entry.shape) || !shape_is_possible(&entry.shape) ||
        !object_integer(object_at(offsets, 0), &entry.begin) ||
        !object_integer(object_at(offsets, 1), &entry.end) || entry.begin < 0 || entry.end < entry.begin)
        refuse_damaged(name, "tensor %s has an impossible type, shape or place", entry.name);
    entry.dtype = dtype_of_safetensors(code);
    if (!entry.dtype)
        refuse(
            "%s holds %s as %s, a type that is unknown or fills no whole bytes; convert it and save it again",
            name, entry.name, code);
    if (!pack_last_axis(&entry.shape, dtype_packing(entry.dtype)))
        refuse("%s holds %s as %s, in rows that fill no whole bytes; convert it and save it again", name,
               entry.name, code);
    if (entry.end - entry.begin != shape_elements(&entry.shape) * entry.dtype->size)
        refuse_damaged(name, "the bytes of tensor %s do not match its shape", entry.name);
    return entry;
}

static int by_place(const void *left, const void *right)
{
    const Entry *a = *(Entry *const *)left, *b = *(Entry *const *)right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    if (a->end != b->end)
        return a->end < b->end ? -1 : 1;
    return (a->position > b->position) - (a->position < b->position);
}

/* Passes the header's members to `take`, some at a time. Stores the offset at which the data starts first. */
static void read_header(Arena *arena, const Recipe *file, const char *name, uint64_t *start,
                        void (*take)(void *context, const Object *members), void *context)
{
    if (format_of(file) != FORMAT_SAFETENSORS)
        refuse_foreign(file, name, "safetensors");
    uint8_t length[LENGTH_SIZE];
    recipe_fetch(file, 0, sizeof length, length);
    uint64_t size = little_endian(length, sizeof length);
    if (size > MAX_JSON_BYTES)
        refuse_over_limit(name, MAX_JSON_BYTES, "bytes of header");
    *start = LENGTH_SIZE + size;
    if (*start > recipe_size(file))
        refuse_cut_off(name, "it ends within its header");
    JsonText text = {recipe_load(arena, recipe_slice(arena, file, LENGTH_SIZE, size)), size};
    while (text.size && text.text[text.size - 1] == ' ')
        text.size--;
    const char *label = arena_printf(arena, "the header of %s", name);
    if (text.size > 1 && text.text[0] == '{' && text.text[text.size - 1] == '}')
        json_read_slices(arena, text, label, take, context);
    else
        take(context, json_read(arena, text.text, size, label));
}

typedef struct {
    Arena *arena, *scratch;
    const Recipe *file;
    const char *name;
    uint64_t start;
    VECTOR(Entry *) entries;
    Map by_name;
    Object *metadata;
} Header;

static void check_ends(void *context, const Object *members)
{
    const Header *header = context;
    FOR_EACH(member, members->members) {
        int64_t end;
        if (object_integer(object_at(object_get(member->value, "data_offsets"), 1), &end) &&
            end > (int64_t)(recipe_size(header->file) - header->start))
            refuse_cut_off(header->name, "it ends within tensor %s", member->key->bytes);
    }
}

void safetensors_check_length(Arena *arena, const Recipe *file, const char *name)
{
    Header header = {.file = file, .name = name};
    read_header(arena, file, name, &header.start, check_ends, &header);
}

static Object *read_metadata(Arena *arena, const Object *notes)
{
    Object *metadata = object_container(arena, OBJECT_DICT);
    if (object_is_mapping(notes))
        FOR_EACH(note, notes->members)
            if (object_text(note->value))
                object_set(arena, metadata, note->key->bytes, object_string(arena, note->value->bytes));
    return metadata;
}

/* A later entry of the same name replaces the earlier. */
static void add_entries(void *context, const Object *members)
{
    Header *header = context;
    Arena *scratch = header->scratch;
    FOR_EACH(member, members->members) {
        if (!strcmp(member->key->bytes, METADATA)) {
            header->metadata = read_metadata(header->arena, member->value);
            continue;
        }
        Entry *entry = map_get(&header->by_name, member->key->bytes);
        size_t position = entry ? entry->position : header->entries.count;
        if (!entry) {
            map_set(scratch, &header->by_name, member->key->bytes, entry = NEW(scratch, Entry));
            PUSH(scratch, header->entries, entry);
        }
        *entry = read_entry(member, position, header->name);
        entry->name = arena_strdup(scratch, entry->name);
    }
}

void safetensors_expect(const Recipe *file)
{
    if (format_of(file) != FORMAT_SAFETENSORS)
        return;
    uint8_t length[LENGTH_SIZE];
    recipe_fetch(file, 0, sizeof length, length);
    if (little_endian(length, sizeof length) <= MAX_JSON_BYTES)
        recipe_expect(file, LENGTH_SIZE, little_endian(length, sizeof length));
}

Object *safetensors_read(Arena *arena, const Recipe *file, const char *name)
{
    Arena *scratch = arena_child(arena);
    Header header = {arena, scratch, file, name, .metadata = object_container(arena, OBJECT_DICT)};
    read_header(scratch, file, name, &header.start, add_entries, &header);
    if (header.entries.count)
        qsort((void *)header.entries.items, header.entries.count, sizeof(Entry *), by_place);

    Object *tensors = object_container(arena, OBJECT_DICT);
    tensors->state = header.metadata;
    RESERVE(arena, tensors->members, header.entries.count);
    uint64_t offset = header.start;
    FOR_EACH(next, header.entries) {
        const Entry *entry = *next;
        uint64_t size = (uint64_t)(entry->end - entry->begin);
        if ((uint64_t)entry->begin != offset - header.start)
            refuse_damaged(name, "tensor %s overlaps another, or follows a gap", entry->name);
        if (size > recipe_size(file) - offset)
            refuse_cut_off(name, "it ends within tensor %s", entry->name);
        Object *storage = object_storage(arena, entry->dtype, recipe_slice(arena, file, offset, size));
        object_set(arena, tensors, entry->name, object_tensor(arena, storage, &entry->shape));
        offset += size;
    }
    if (offset != recipe_size(file))
        refuse_damaged(name, "%" PRIu64 " bytes follow its last tensor", recipe_size(file) - offset);
    arena_clear(scratch);
    return tensors;
}

void safetensors_inherit(Arena *arena, Object *tensors, const Object *source)
{
    if (!source || source->kind != OBJECT_DICT || !source->state)
        return;
    if (!tensors->state)
        tensors->state = object_container(arena, OBJECT_DICT);
    FOR_EACH(note, source->state->members)
        if (!object_find(tensors->state, note->key))
            object_put(arena, tensors->state, note->key, note->value);
}

static bool is_valid_name(const Object *key)
{
    const char *text = object_text(key);
    if (!text || !strcmp(text, METADATA))
        return false;
    while (*text && utf8_length(text))
        text += utf8_length(text);
    return text == key->bytes + key->size;
}

static bool fills_storage(const Tensor *tensor)
{
    int64_t elements = shape_elements(tensor->shape);
    if ((uint64_t)elements * tensor->dtype->size != recipe_size(tensor->storage->data))
        return false;
    for (int64_t axis = tensor->shape->axes - 1, stride = 1; elements && axis >= 0; axis--) {
        if (tensor->shape->size[axis] > 1 && tensor->stride[axis] != stride)
            return false;
        stride *= tensor->shape->size[axis];
    }
    return true;
}

static const Tensor *storable_tensor(const Member *member)
{
    if (!is_valid_name(member->key))
        refuse("safetensors cannot hold a tensor whose name is %s or is not text; rename it", METADATA);
    const Tensor *tensor = object_as_tensor(member->value);
    if (!tensor || tensor->flags || !fills_storage(tensor))
        refuse("safetensors cannot hold %s, which is not a plain contiguous tensor", member->key->bytes);
    if (!tensor->dtype->safetensors || (!tensor->shape->axes && dtype_packing(tensor->dtype) > 1))
        refuse("safetensors cannot hold %s, which is of type %s", member->key->bytes, tensor->dtype->name);
    return tensor;
}

static Object *list_of(Arena *arena, const int64_t *numbers, int64_t count)
{
    Object *list = object_container(arena, OBJECT_LIST);
    for (int64_t i = 0; i < count; i++)
        object_append(arena, list, object_int(arena, numbers[i]));
    return list;
}

static Object *describe(Arena *arena, const Tensor *tensor, const int64_t offsets[2])
{
    Shape shape = *tensor->shape;
    if (shape.axes)
        shape.size[shape.axes - 1] *= dtype_packing(tensor->dtype);
    Object *entry = object_container(arena, OBJECT_DICT);
    object_set(arena, entry, "dtype", object_string(arena, tensor->dtype->safetensors));
    object_set(arena, entry, "shape", list_of(arena, shape.size, shape.axes));
    object_set(arena, entry, "data_offsets", list_of(arena, offsets, 2));
    return entry;
}

/* The header is written a member at a time, since its objects would take ten times its size. */
static void add_member(Arena *arena, Buffer *header, Arena *scratch, const Object *key, const Object *value)
{
    buffer_printf(arena, header, "%s%s:%s", header->count > LENGTH_SIZE ? "," : "{",
                  json_write_compact(scratch, key), json_write_compact(scratch, value));
    if (header->count > MAX_JSON_BYTES)
        refuse("a JSON document would be longer than the limit of %d bytes", MAX_JSON_BYTES);
}

static const Recipe *finish_header(Arena *arena, Arena *scratch, Buffer *header)
{
    buffer_printf(scratch, header, "}%*s", (int)(-(header->count + 1) % WIDEST_ITEM), "");
    Buffer length = {0};
    append_little_endian(scratch, &length, header->count - LENGTH_SIZE, LENGTH_SIZE);
    memcpy(header->items, length.items, LENGTH_SIZE);
    return recipe_literal(arena, header->items, header->count);
}

/* The alignment that a tensor leaves intact. */
static uint64_t alignment_of(const Tensor *tensor, TensorOrder order)
{
    uint64_t size =
        (order == WIDER_TYPES_FIRST ? tensor->dtype->size : recipe_size(tensor->storage->data)) | WIDEST_ITEM;
    return size & -size;
}

const Recipe *safetensors_write(Arena *arena, const Object *tensors, TensorOrder order)
{
    Arena *scratch = arena_child(arena);
    Arena *of_member = arena_child(scratch);
    Object *metadata = object_container(scratch, OBJECT_DICT);
    object_set(scratch, metadata, "format", object_string(scratch, "pt"));
    if (tensors->state)
        FOR_EACH(note, tensors->state->members)
            object_put(scratch, metadata, note->key, note->value);
    Buffer header = {0};
    append_little_endian(scratch, &header, 0, LENGTH_SIZE);
    add_member(scratch, &header, scratch, object_string(scratch, METADATA), metadata);

    VECTOR(const Recipe *) parts = {0};
    PUSH(scratch, parts, NULL); /* the header's place */
    int64_t end = 0;
    for (uint64_t width = WIDEST_ITEM; width; width /= 2) {
        for (size_t i = 0; i < tensors->members.count; i++) {
            const Member *member = &tensors->members.items[i];
            const Tensor *tensor = storable_tensor(member);
            if (alignment_of(tensor, order) != width)
                continue;
            int64_t begin = end;
            if (__builtin_add_overflow(begin, recipe_size(tensor->storage->data), &end))
                refuse("the tensors are too large for one file");
            add_member(scratch, &header, of_member, member->key,
                       describe(of_member, tensor, (int64_t[]){begin, end}));
            arena_clear(of_member);
            PUSH(scratch, parts, recipe_cached(arena, tensor->storage->data));
        }
    }
    parts.items[0] = finish_header(arena, scratch, &header);
    const Recipe *file = recipe_concat(arena, parts.items, parts.count);
    arena_clear(scratch);
    return file;
}

#include "reshard/format/gguf.h"

#include <math.h>

#include "reshard/format/bytes.h"

enum { VERSION = 3, ALIGNMENT = 32 };

static void put_number(GgufList *list, uint64_t value, size_t size)
{
    append_little_endian(list->arena, &list->bytes, value, size);
}

static void put_text(GgufList *list, const char *text)
{
    put_number(list, strlen(text), sizeof(uint64_t));
    buffer_append(list->arena, &list->bytes, text, strlen(text));
}

static void put_float(GgufList *list, float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    put_number(list, bits, sizeof bits);
}

/* ---- Keys ---- */

static void begin_key(GgufList *keys, const char *name, GgufValueType type)
{
    put_text(keys, name);
    put_number(keys, type, sizeof(uint32_t));
    keys->count++;
}

void gguf_add_value(GgufList *keys, const char *name, const Object *value)
{
    if (value->kind == OBJECT_BOOL) {
        begin_key(keys, name, GGUF_BOOL);
        put_number(keys, value->integer != 0, 1);
    } else if (value->kind == OBJECT_INT && value->integer >= 0 && value->integer <= UINT32_MAX) {
        begin_key(keys, name, GGUF_UINT32);
        put_number(keys, (uint64_t)value->integer, sizeof(uint32_t));
    } else if (value->kind == OBJECT_FLOAT && isfinite((float)value->real)) {
        begin_key(keys, name, GGUF_FLOAT32);
        put_float(keys, (float)value->real);
    } else if (object_text(value)) {
        begin_key(keys, name, GGUF_STRING);
        put_text(keys, object_text(value));
    } else {
        refuse("the model's configuration gives GGUF's %s no value that it can hold; fix that setting", name);
    }
}

void gguf_add_array(GgufList *keys, const char *name, GgufValueType type, const GgufList *items)
{
    begin_key(keys, name, GGUF_ARRAY);
    put_number(keys, type, sizeof(uint32_t));
    put_number(keys, items->count, sizeof(uint64_t));
    if (items->count)
        buffer_append(keys->arena, &keys->bytes, items->bytes.items, items->bytes.count);
}

void gguf_append_text(GgufList *items, const char *text)
{
    put_text(items, text);
    items->count++;
}

void gguf_append_int(GgufList *items, int32_t value)
{
    put_number(items, (uint32_t)value, sizeof value);
    items->count++;
}

void gguf_append_float(GgufList *items, float value)
{
    put_float(items, value);
    items->count++;
}

/* ---- The file ---- */

uint32_t gguf_float_type(const DType *dtype)
{
    static const uint32_t numbers[] = {[KERNEL_FP32] = 0, [KERNEL_FP16] = 1, [KERNEL_BF16] = 30};
    return numbers[kernel_float(dtype)];
}

static uint64_t padding_after(uint64_t size)
{
    return -size % ALIGNMENT;
}

static void describe(GgufList *list, const GgufTensor *tensor, uint64_t offset)
{
    put_text(list, tensor->name);
    put_number(list, (uint64_t)tensor->shape.axes, sizeof(uint32_t));
    for (int64_t axis = tensor->shape.axes; axis-- > 0;)
        put_number(list, (uint64_t)tensor->shape.size[axis], sizeof(uint64_t));
    put_number(list, tensor->type, sizeof(uint32_t));
    put_number(list, offset, sizeof(uint64_t));
}

const Recipe *gguf_write(Arena *arena, const Recipe *keys, uint64_t key_count, const GgufTensor *tensors,
                         size_t count)
{
    enum { HEAD, KEYS, TABLE, GAP, DATA };
    Arena *scratch = arena_child(arena);
    GgufList head = {.arena = scratch};
    buffer_printf(scratch, &head.bytes, "GGUF");
    put_number(&head, VERSION, sizeof(uint32_t));
    put_number(&head, count, sizeof(uint64_t));
    put_number(&head, key_count, sizeof(uint64_t));

    GgufList table = {.arena = scratch};
    const Recipe **parts = NEW_ARRAY(scratch, const Recipe *, DATA + 2 * count);
    uint64_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t size = recipe_size(tensors[i].data);
        describe(&table, &tensors[i], offset);
        parts[DATA + 2 * i] = recipe_cached(arena, tensors[i].data);
        parts[DATA + 2 * i + 1] = recipe_zeros(arena, padding_after(size));
        offset += size + padding_after(size);
    }
    parts[HEAD] = recipe_literal(arena, head.bytes.items, head.bytes.count);
    parts[KEYS] = keys;
    parts[TABLE] = recipe_literal(arena, table.bytes.items, table.bytes.count);
    parts[GAP] = recipe_zeros(arena, padding_after(head.bytes.count + recipe_size(keys) + table.bytes.count));
    const Recipe *file = recipe_concat(arena, parts, DATA + 2 * count);
    arena_clear(scratch);
    return file;
}

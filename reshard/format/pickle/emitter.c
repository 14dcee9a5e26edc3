#include "reshard/format/pickle/emitter.h"

#include "reshard/format/bytes.h"

static void emit_raw(Emitter *emitter, const void *bytes, size_t size)
{
    buffer_append(emitter->arena, &emitter->pickle.bytes, bytes, size);
}

void emit_opcode(Emitter *emitter, Opcode opcode)
{
    append_little_endian(emitter->arena, &emitter->pickle.bytes, opcode, 1);
}

void emit_counted(Emitter *emitter, Opcode opcode, uint64_t argument, size_t width)
{
    emit_opcode(emitter, opcode);
    append_little_endian(emitter->arena, &emitter->pickle.bytes, argument, width);
}

/* Many opcodes come in two forms, for an argument of one byte and of four. */
static void emit_either(Emitter *emitter, Opcode narrow, Opcode wide, uint64_t argument)
{
    bool fits = argument <= UINT8_MAX;
    emit_counted(emitter, fits ? narrow : wide, argument, fits ? 1 : 4);
}

static MemoSlot *slot_at(Emitter *emitter, void **place)
{
    if (!*place)
        *place = NEW(emitter->arena, MemoSlot);
    return *place;
}

static MemoSlot *slot_in(Emitter *emitter, Map *map, const void *key, size_t size)
{
    return slot_at(emitter, map_place(emitter->arena, map, key, size));
}

MemoSlot *memo_slot_of(Emitter *emitter, const Object *object)
{
    MemoSlot *slot = map_get_at(&emitter->by_address, object);
    if (slot)
        return slot;
    if (object_has_bytes(object) && object->kind != OBJECT_BYTEARRAY)
        slot = slot_at(emitter, map_place_lasting(emitter->arena, &emitter->by_content[object->kind],
                                                  object->bytes, object->size));
    else
        slot = NEW(emitter->arena, MemoSlot);
    map_set_at(emitter->arena, &emitter->by_address, object, slot);
    return slot;
}

void emit_put(Emitter *emitter, MemoSlot *slot)
{
    slot->index = emitter->memo_size++;
    slot->filled = true;
    emit_either(emitter, OP_BINPUT, OP_LONG_BINPUT, slot->index);
}

void emit_get(Emitter *emitter, const MemoSlot *slot)
{
    emit_either(emitter, OP_BINGET, OP_LONG_BINGET, slot->index);
}

static void emit_bytes(Emitter *emitter, MemoSlot *slot, ObjectKind kind, const char *bytes, size_t size)
{
    if (slot->filled) {
        emit_get(emitter, slot);
        return;
    }
    if (kind == OBJECT_STRING)
        emit_counted(emitter, OP_BINUNICODE, size, 4);
    else if (kind == OBJECT_OLD_STRING)
        emit_either(emitter, OP_SHORT_BINSTRING, OP_BINSTRING, size);
    else if (kind == OBJECT_BIG_INT)
        emit_either(emitter, OP_LONG1, OP_LONG4, size);
    else if (kind == OBJECT_BYTES)
        emit_either(emitter, OP_SHORT_BINBYTES, OP_BINBYTES, size);
    else
        emit_counted(emitter, OP_BYTEARRAY8, size, 8);
    emit_raw(emitter, bytes, size);
    emit_put(emitter, slot);
}

void emit_string(Emitter *emitter, const char *text)
{
    size_t size = strlen(text);
    MemoSlot *slot = slot_in(emitter, &emitter->by_content[OBJECT_STRING], text, size);
    emit_bytes(emitter, slot, OBJECT_STRING, text, size);
}

void emit_global(Emitter *emitter, const char *module, const char *name)
{
    /* Spelled out in place to serve as the memo's key, and taken back if it is there already. */
    Buffer *out = &emitter->pickle.bytes;
    size_t start = out->count;
    buffer_printf(emitter->arena, out, "%c%s\n%s\n", OP_GLOBAL, module, name);
    MemoSlot *slot =
        slot_in(emitter, &emitter->by_content[OBJECT_GLOBAL], out->items + start, out->count - start);
    if (slot->filled) {
        out->count = start;
        emit_get(emitter, slot);
    } else {
        emit_put(emitter, slot);
    }
}

void emit_integer(Emitter *emitter, int64_t value)
{
    if (value >= 0 && value <= UINT8_MAX) {
        emit_counted(emitter, OP_BININT1, (uint64_t)value, 1);
    } else if (value >= 0 && value <= UINT16_MAX) {
        emit_counted(emitter, OP_BININT2, (uint64_t)value, 2);
    } else if (value >= INT32_MIN && value <= INT32_MAX) {
        emit_counted(emitter, OP_BININT, (uint64_t)value, 4);
    } else {
        emit_counted(emitter, OP_LONG1, sizeof value, 1);
        append_little_endian(emitter->arena, &emitter->pickle.bytes, (uint64_t)value, sizeof value);
    }
}

static void emit_float(Emitter *emitter, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    emit_counted(emitter, OP_BINFLOAT, __builtin_bswap64(bits), sizeof bits);
}

static const char *storage_key(Emitter *emitter, const Object *storage)
{
    char *key = map_get_at(&emitter->storage_keys, storage);
    if (!key) {
        key = arena_printf(emitter->arena, "%zu", emitter->pickle.storages.count);
        map_set_at(emitter->arena, &emitter->storage_keys, storage, key);
        PUSH(emitter->arena, emitter->pickle.storages, (Object *)storage);
    }
    return key;
}

/* ('storage', class, key, location, elements) */
static void emit_storage(Emitter *emitter, const Object *storage)
{
    uint64_t size = recipe_size(storage->data);
    emit_opcode(emitter, OP_MARK);
    emit_string(emitter, "storage");
    if (storage->untyped)
        emit_global(emitter, "torch.storage", "UntypedStorage");
    else
        emit_global(emitter, "torch", storage->dtype->storage);
    emit_string(emitter, storage_key(emitter, storage));
    emit_string(emitter, "cpu");
    emit_integer(emitter, (int64_t)(storage->untyped ? size : size / storage->dtype->size));
    emit_opcode(emitter, OP_TUPLE);
    emit_opcode(emitter, OP_BINPERSID);
}

void emit_scalar(Emitter *emitter, const Object *object)
{
    if (object_is_none(object))
        emit_opcode(emitter, OP_NONE);
    else if (object_has_bytes(object))
        emit_bytes(emitter, memo_slot_of(emitter, object), object->kind, object->bytes, object->size);
    else if (object->kind == OBJECT_BOOL)
        emit_opcode(emitter, object->integer ? OP_NEWTRUE : OP_NEWFALSE);
    else if (object->kind == OBJECT_INT)
        emit_integer(emitter, object->integer);
    else if (object->kind == OBJECT_FLOAT)
        emit_float(emitter, object->real);
    else if (object->kind == OBJECT_GLOBAL)
        emit_global(emitter, object->module, object->name);
    else if (object->kind == OBJECT_EXTENSION)
        emit_counted(emitter, OP_EXT4, (uint64_t)object->integer, 4);
    else
        emit_storage(emitter, object);
}

void emit_sizes(Emitter *emitter, const int64_t *sizes, int64_t count)
{
    emit_opcode(emitter, OP_MARK);
    for (int64_t i = 0; i < count; i++)
        emit_integer(emitter, sizes[i]);
    emit_opcode(emitter, OP_TUPLE);
}

/* The older function, which every torch has, takes the type from the storage. */
static bool needs_own_dtype(const Tensor *tensor)
{
    return tensor->dtype != (tensor->storage->untyped ? UINT8 : tensor->storage->dtype);
}

void emit_tensor_function(Emitter *emitter, const Tensor *tensor)
{
    emit_global(emitter, "torch._utils",
                needs_own_dtype(tensor) ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
}

void emit_tensor_arguments(Emitter *emitter, const Tensor *tensor)
{
    emit_opcode(emitter, OP_MARK);
    emit_storage(emitter, tensor->storage);
    emit_integer(emitter, tensor->offset);
    emit_sizes(emitter, tensor->shape->size, tensor->shape->axes);
    emit_sizes(emitter, tensor->stride, tensor->shape->axes);
    emit_opcode(emitter, tensor->requires_grad ? OP_NEWTRUE : OP_NEWFALSE);
    emit_global(emitter, "collections", "OrderedDict");
    emit_opcode(emitter, OP_EMPTY_TUPLE);
    emit_opcode(emitter, OP_REDUCE);
    if (needs_own_dtype(tensor))
        emit_global(emitter, "torch", tensor->dtype->name);
}

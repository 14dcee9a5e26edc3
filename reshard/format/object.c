/* Making objects, and asking what they are. */
#include "reshard/format/object.h"

#include <math.h>

/* A scalar has at most two fields, as a string does. */
static Object *new_scalar(Arena *arena, ObjectKind kind)
{
    Object *object = arena_alloc(arena, 1, offsetof(Object, size) + sizeof(size_t));
    object->kind = kind;
    return object;
}

Object *object_none(Arena *arena)
{
    return new_scalar(arena, OBJECT_NONE);
}

Object *object_bool(Arena *arena, bool value)
{
    Object *object = new_scalar(arena, OBJECT_BOOL);
    object->integer = value;
    return object;
}

Object *object_int(Arena *arena, int64_t value)
{
    Object *object = new_scalar(arena, OBJECT_INT);
    object->integer = value;
    return object;
}

Object *object_float(Arena *arena, double value)
{
    Object *object = new_scalar(arena, OBJECT_FLOAT);
    object->real = value;
    return object;
}

Object *object_bytes(Arena *arena, ObjectKind kind, const void *bytes, size_t size)
{
    Object *object = new_scalar(arena, kind);
    object->bytes = arena_copy(arena, bytes, size);
    object->size = size;
    return object;
}

Object *object_string(Arena *arena, const char *text)
{
    return object_bytes(arena, OBJECT_STRING, text, strlen(text));
}

Object *object_global(Arena *arena, const char *module, const char *name)
{
    Object *object = new_scalar(arena, OBJECT_GLOBAL);
    object->module = arena_strdup(arena, module);
    object->name = arena_strdup(arena, name);
    return object;
}

Object *object_container(Arena *arena, ObjectKind kind)
{
    Object *object = NEW(arena, Object);
    object->kind = kind;
    return object;
}

Object *object_call(Arena *arena, Object *callable, Object *arguments)
{
    Object *object = object_container(arena, OBJECT_INSTANCE);
    object->callable = callable;
    object->arguments = arguments;
    return object;
}

static Object *instance_of(Arena *arena, const char *module, const char *name)
{
    return object_call(arena, object_global(arena, module, name), object_container(arena, OBJECT_TUPLE));
}

Object *object_ordered_dict(Arena *arena)
{
    return instance_of(arena, "collections", "OrderedDict");
}

Object *object_namespace(Arena *arena)
{
    Object *object = instance_of(arena, "argparse", "Namespace");
    object->is_new = true;
    return object;
}

Object *object_size(Arena *arena, const Shape *shape)
{
    Object *sizes = object_container(arena, OBJECT_TUPLE);
    for (int64_t axis = 0; axis < shape->axes; axis++)
        object_append(arena, sizes, object_int(arena, shape->size[axis]));
    Object *object = instance_of(arena, "torch", "Size");
    object_append(arena, object->arguments, sizes);
    return object;
}

Object *object_storage(Arena *arena, const DType *dtype, const Recipe *data)
{
    Object *object = new_scalar(arena, OBJECT_STORAGE);
    object->dtype = dtype;
    object->data = data;
    object->untyped = !dtype->storage;
    return object;
}

Object *object_tensor(Arena *arena, Object *storage, const Shape *shape)
{
    Object *object = new_scalar(arena, OBJECT_TENSOR);
    object->tensor = NEW(arena, Tensor);
    object_refill(arena, object, storage, shape);
    return object;
}

void object_append(Arena *arena, Object *sequence, Object *item)
{
    if (!object_is_container(sequence))
        refuse("the checkpoint holds something else where a list belongs");
    PUSH(arena, sequence->items, item);
}

const char *object_text(const Object *object)
{
    bool is_text = object && (object->kind == OBJECT_STRING || object->kind == OBJECT_OLD_STRING);
    return is_text ? object->bytes : NULL;
}

bool object_integer(const Object *object, int64_t *value)
{
    if (object && (object->kind == OBJECT_INT || object->kind == OBJECT_BOOL)) {
        *value = object->integer;
        return true;
    }
    if (!object || object->kind != OBJECT_FLOAT)
        return false;
    bool whole = object->real >= -0x1p63 && object->real < 0x1p63 && object->real == trunc(object->real);
    if (whole)
        *value = (int64_t)object->real;
    return whole;
}

bool object_shape(const Object *object, Shape *shape)
{
    if (object_is_instance(object, "Size") && object->arguments->items.count == 1)
        object = object->arguments->items.items[0];
    if (!object_is_sequence(object) || object->items.count > MAX_AXES)
        return false;
    Shape found = {0};
    for (size_t i = 0; i < object->items.count; i++) {
        const Object *size = object->items.items[i];
        if (size->kind != OBJECT_INT || size->integer < 0)
            return false;
        found.size[found.axes++] = size->integer;
    }
    *shape = found;
    return true;
}

bool object_has_bytes(const Object *object)
{
    return object && (object_text(object) || object->kind == OBJECT_BIG_INT || object->kind == OBJECT_BYTES ||
                      object->kind == OBJECT_BYTEARRAY);
}

bool object_is_container(const Object *object)
{
    return object && object->kind >= OBJECT_TUPLE && object->kind <= OBJECT_INSTANCE;
}

bool object_is_sequence(const Object *object)
{
    return object && (object->kind == OBJECT_TUPLE || object->kind == OBJECT_LIST);
}

bool object_is_global(const Object *object, const char *module, const char *name)
{
    return object && object->kind == OBJECT_GLOBAL && !strcmp(object->name, name) &&
           !strcmp(object->module, module);
}

bool object_is_none(const Object *object)
{
    return !object || object->kind == OBJECT_NONE;
}

bool object_is_mapping(const Object *object)
{
    return object_is_container(object) &&
           (object->kind == OBJECT_DICT || object->is_mapping || object_is_instance(object, "OrderedDict") ||
            object_is_instance(object, "defaultdict"));
}

bool object_is_instance(const Object *object, const char *class_name)
{
    return object && object->kind == OBJECT_INSTANCE && object->callable->kind == OBJECT_GLOBAL &&
           !strcmp(object->callable->name, class_name);
}

#include "reshard/format/storage_id.h"

#include "reshard/format/diagnose.h"
#include "reshard/format/limits.h"

enum { TAG, CLASS, KEY, LOCATION, ELEMENTS, VIEW };

static bool is_untyped(const Object *class)
{
    return !strcmp(class->name, "UntypedStorage") || !strcmp(class->name, "_UntypedStorage");
}

StorageId storage_id_read(const Object *id, const char *name)
{
    const char *tag = object_is_sequence(id) ? object_text(object_at(id, TAG)) : NULL;
    if (!tag || strcmp(tag, "storage") != 0)
        refuse("%s refers to an outside object that is no storage; save it again with plain torch.save",
               name);

    const Object *class = object_at(id, CLASS);
    const Object *key = object_at(id, KEY);
    int64_t elements;
    if (!object_integer(object_at(id, ELEMENTS), &elements) || elements < 0 || elements >> 52 ||
        class->kind != OBJECT_GLOBAL || !object_text(key) || key->size > MAX_KEY_BYTES ||
        strlen(key->bytes) != key->size)
        refuse_damaged(name, "a storage has an impossible type, key or size");

    const DType *dtype = is_untyped(class) ? UINT8 : dtype_of_storage(class->name);
    if (!dtype)
        refuse(
            "%s holds a %s.%s, whose elements are of no known type; convert those tensors and save it again",
            name, class->module, class->name);
    const Object *view = object_at(id, VIEW);
    return (StorageId){key->bytes, dtype, is_untyped(class), (uint64_t)elements * dtype->size,
                       object_is_none(view) ? NULL : view};
}

Object *storage_from_id(Arena *arena, const StorageId *id, const Recipe *data)
{
    Object *storage = object_storage(arena, id->dtype, data);
    storage->untyped = id->untyped;
    return storage;
}

Object *storage_seen_again(Arena *arena, const StorageId *id, Object *first)
{
    bool same_type = id->untyped == first->untyped && (id->untyped || id->dtype == first->dtype);
    return same_type || recipe_size(first->data) ? first : storage_from_id(arena, id, first->data);
}

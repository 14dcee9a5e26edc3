/* One file's objects as a tree. A container that is met again is named, so cycles and sharing cost nothing.
 */
#include <math.h>

#include "reshard/report/describe.h"
#include "reshard/report/survey.h"
#include "reshard/rules/expr.h"

enum { DEEPEST = 32, LONGEST_TEXT = 200, MOST_SCALARS = 16 };

typedef struct {
    Arena *arena;
    Map paths; /* of the containers described so far, by address */
} Outline;

static const char *type_name(Arena *arena, const Object *object)
{
    static const char *const names[] = {
        [OBJECT_NONE] = "None",      [OBJECT_BOOL] = "bool",        [OBJECT_INT] = "int",
        [OBJECT_BIG_INT] = "int",    [OBJECT_FLOAT] = "float",      [OBJECT_STRING] = "str",
        [OBJECT_OLD_STRING] = "str", [OBJECT_BYTES] = "bytes",      [OBJECT_BYTEARRAY] = "bytearray",
        [OBJECT_GLOBAL] = "global",  [OBJECT_EXTENSION] = "global", [OBJECT_TUPLE] = "tuple",
        [OBJECT_LIST] = "list",      [OBJECT_SET] = "set",          [OBJECT_FROZENSET] = "frozenset",
        [OBJECT_DICT] = "dict",      [OBJECT_INSTANCE] = "object",  [OBJECT_STORAGE] = "storage",
        [OBJECT_TENSOR] = "tensor"};
    if (object_as_tensor(object))
        return names[OBJECT_TENSOR];
    if (object->kind == OBJECT_INSTANCE && object->callable && object->callable->kind == OBJECT_GLOBAL)
        return arena_printf(arena, "%.*s.%.*s", LONGEST_TEXT, object->callable->module, LONGEST_TEXT,
                            object->callable->name);
    return names[object->kind];
}

static const char *short_text(Arena *arena, const char *text)
{
    bool is_long = strnlen(text, LONGEST_TEXT + 1) > LONGEST_TEXT;
    return is_long ? arena_printf(arena, "%.*s...", LONGEST_TEXT, text) : text;
}

static void describe_leaf(Arena *arena, Object *entry, Object *object)
{
    const Tensor *tensor = object_as_tensor(object);
    if (tensor)
        describe_type(arena, entry, tensor->dtype, "shape", tensor->shape);
    else if (object->kind == OBJECT_STORAGE)
        describe_type(arena, entry, object->dtype, "shape",
                      &(Shape){1, {(int64_t)(recipe_size(object->data) / object->dtype->size)}});
    else if (object->kind == OBJECT_GLOBAL)
        describe_text(
            arena, entry, "value",
            arena_printf(arena, "%.*s.%.*s", LONGEST_TEXT, object->module, LONGEST_TEXT, object->name));
    else if (object_text(object))
        describe_text(arena, entry, "value", short_text(arena, object_text(object)));
    else if (object_has_bytes(object))
        object_set(arena, entry, "length", object_int(arena, (int64_t)object->size));
    else if (object->kind == OBJECT_FLOAT && !isfinite(object->real))
        describe_text(arena, entry, "value", value_text(arena, object)); /* JSON has no such number */
    else if (object->kind != OBJECT_NONE && object->kind != OBJECT_EXTENSION)
        object_set(arena, entry, "value", object);
}

static Object *describe_object(Outline *outline, Object *object, const char *key, const char *above,
                               int depth);

static bool is_run_of_scalars(const Object *object)
{
    FOR_EACH(item, object->items)
        if ((*item)->kind > OBJECT_FLOAT)
            return false;
    return object->items.count > MOST_SCALARS;
}

/* An instance shows what was put in it, then its attributes or, failing those, its arguments. */
static void add_children(Outline *outline, Object *children, const Object *object, const char *path,
                         int depth)
{
    Arena *arena = outline->arena;
    FOR_EACH(member, object->members) {
        const char *key = short_text(arena, value_text(arena, member->key));
        object_append(arena, children, describe_object(outline, member->value, key, path, depth));
    }
    for (size_t i = 0; i < object->items.count; i++)
        object_append(
            arena, children,
            describe_object(outline, object->items.items[i], arena_printf(arena, "%zu", i), path, depth));
    if (object->kind != OBJECT_INSTANCE || children->items.count)
        return;
    Object *inner = object->state ? object->state : object->arguments;
    bool is_fresh = object_is_container(inner) && !map_get_at(&outline->paths, inner);
    if (is_fresh && inner->kind != OBJECT_INSTANCE && !is_run_of_scalars(inner)) {
        map_set_at(arena, &outline->paths, inner, (void *)path);
        add_children(outline, children, inner, path, depth);
    } else if (object->state) {
        object_append(arena, children, describe_object(outline, inner, "state", path, depth));
    }
}

static Object *describe_object(Outline *outline, Object *object, const char *key, const char *above,
                               int depth)
{
    Arena *arena = outline->arena;
    Object *entry = object_container(arena, OBJECT_DICT);
    if (depth)
        describe_text(arena, entry, "key", key);
    describe_text(arena, entry, "type", type_name(arena, object));
    if (!object_is_container(object) || object_as_tensor(object)) {
        describe_leaf(arena, entry, object);
        return entry;
    }
    size_t length = object->items.count + object->members.count;
    if (length || object->kind != OBJECT_INSTANCE)
        object_set(arena, entry, "length", object_int(arena, (int64_t)length));
    const char *earlier = map_get_at(&outline->paths, object);
    if (earlier && (length || object->kind == OBJECT_INSTANCE)) {
        describe_text(arena, entry, "same_as", *earlier ? earlier : ".");
    } else if (depth < DEEPEST && !is_run_of_scalars(object)) {
        const char *path = short_text(arena, *above ? arena_printf(arena, "%s.%s", above, key) : key);
        map_set_at(arena, &outline->paths, object, (void *)path);
        add_children(outline, object_add(arena, entry, "children", OBJECT_LIST), object, path, depth + 1);
    }
    return entry;
}

Object *describe_file(Arena *arena, const char *path)
{
    Source *source = source_open(arena, path, path);
    Object *report = object_container(arena, OBJECT_DICT);
    describe_text(arena, report, "file", path);
    object_set(arena, report, "bytes", object_int(arena, source_stat(source)->st_size));
    object_set(arena, report, "tree",
               describe_object(&(Outline){.arena = arena}, survey_file(arena, source), "", "", 0));
    return report;
}

/* Walking and copying whole graphs. Stacks are explicit, so a deep graph costs heap rather than stack. */
#include <inttypes.h>

#include "reshard/format/limits.h"
#include "reshard/format/object.h"

/* One reference that an object holds. */
typedef struct {
    Object **target;   /* NULL past the last one; what it points to may be NULL */
    const Object *key; /* if it is a member's value */
    int64_t position;  /* if it is an item; else negative */
} Edge;

static Edge unnamed(Object **target)
{
    return (Edge){.target = target, .position = -1};
}

/* In the order of a pickle: what makes the object, its items, its members, its state. */
static Edge edge_at(Object *object, size_t i)
{
    if (object->kind == OBJECT_TENSOR && i < 2)
        return unnamed(i ? &object->tensor->flags : &object->tensor->storage);
    if (!object_is_container(object))
        return unnamed(NULL);

    Object **making[] = {&object->callable, &object->arguments, &object->keywords};
    if (i < COUNT_OF(making))
        return unnamed(making[i]);
    i -= COUNT_OF(making);
    if (i < object->items.count)
        return (Edge){.target = &object->items.items[i], .position = (int64_t)i};
    i -= object->items.count;
    if (i < 2 * object->members.count) {
        Member *member = &object->members.items[i / 2];
        return i % 2 ? (Edge){&member->value, member->key, -1} : unnamed(&member->key);
    }
    i -= 2 * object->members.count;
    Object **building[] = {&object->setter, &object->state};
    return unnamed(i < COUNT_OF(building) ? building[i] : NULL);
}

typedef struct {
    Object *object;
    size_t next_edge;
    size_t path_size;
    bool is_arguments; /* of a call: they go by the name of its result */
} Frame;

typedef VECTOR(Frame) Frames;

static void extend_path(Arena *arena, Buffer *path, Edge edge)
{
    const char *dot = path->count ? "." : "";
    int64_t number = edge.position;
    if (object_text(edge.key))
        buffer_printf(arena, path, "%s%s", dot, object_text(edge.key));
    else if (number >= 0 || object_integer(edge.key, &number))
        buffer_printf(arena, path, "%s%" PRId64, dot, number);
    else if (edge.key)
        buffer_printf(arena, path, "%s?", dot);
}

void object_walk(Arena *arena, const Object *root,
                 bool (*visit)(void *context, Object *object, const char *path), void *context)
{
    if (!root || !visit(context, (Object *)root, ""))
        return;
    Arena *scratch = arena_child(arena);
    Map seen = {0};
    Buffer path = {0};
    Frames stack = {0};
    map_set_at(scratch, &seen, root, (void *)root);
    PUSH(scratch, stack, (Frame){.object = (Object *)root});
    while (stack.count) {
        Frame *parent = &stack.items[stack.count - 1];
        Edge edge = edge_at(parent->object, parent->next_edge++);
        if (!edge.target) {
            stack.count--;
            continue;
        }
        Object *child = *edge.target;
        if (!child || map_get_at(&seen, child))
            continue;
        map_set_at(scratch, &seen, child, child);
        path.count = parent->path_size;
        buffer_append(scratch, &path, "", 0);
        if (!parent->is_arguments)
            extend_path(scratch, &path, edge);
        bool is_arguments = parent->object->kind == OBJECT_INSTANCE && child == parent->object->arguments;
        if (visit(context, child, path.items))
            PUSH(scratch, stack, (Frame){child, 0, path.count, is_arguments});
    }
    arena_clear(scratch);
}

typedef struct {
    Arena *arena;
    Arena *scratch;
    Arena *copies_arena;
    Map *copies;
    Interner *interner; /* NULL unless it detaches */
    Frames unfinished;  /* copies that still refer to originals */
} Copier;

static const void *intern_array(const Copier *copier, const void *bytes, size_t size)
{
    Interner *interner = copier->interner;
    void **place = map_place(interner->scratch, &interner->arrays, bytes, size);
    if (!*place)
        *place = memcpy(arena_alloc(copier->arena, 1, size), bytes, size);
    return *place;
}

static Object *intern_string(const Copier *copier, const Object *original)
{
    Interner *interner = copier->interner;
    Object *string = map_find(&interner->strings, original->bytes, original->size);
    if (!string) {
        string = object_bytes(copier->arena, OBJECT_STRING, original->bytes, original->size);
        *map_place_lasting(interner->scratch, &interner->strings, string->bytes, string->size) = string;
    }
    return string;
}

static Tensor *copy_tensor(const Copier *copier, const Tensor *original)
{
    Tensor *tensor = NEW(copier->arena, Tensor);
    *tensor = *original;
    if (copier->interner) {
        tensor->shape = intern_array(copier, original->shape, sizeof(Shape));
        tensor->stride =
            intern_array(copier, original->stride, (size_t)original->shape->axes * sizeof(int64_t));
    }
    return tensor;
}

/* A copy that refers to the same objects as the original. */
static Object *copy_shallow(const Copier *copier, const Object *original)
{
    Arena *arena = copier->arena;
    if (original->kind == OBJECT_STRING)
        return intern_string(copier, original);
    if (object_has_bytes(original))
        return object_bytes(arena, original->kind, original->bytes, original->size);
    if (original->kind == OBJECT_GLOBAL)
        return object_global(arena, original->module, original->name);
    if (!object_is_container(original)) {
        Object *copy = object_none(arena);
        copy->kind = original->kind;
        copy->integer = original->integer;
        if (original->kind == OBJECT_TENSOR)
            copy->tensor = copy_tensor(copier, original->tensor);
        return copy;
    }
    Object *copy = NEW(arena, Object);
    *copy = *original;
    copy->items = (Objects){0};
    if (original->items.count)
        RESERVE(arena, copy->items, original->items.count);
    for (size_t i = 0; i < original->items.count; i++)
        PUSH(arena, copy->items, original->items.items[i]);
    return copy;
}

static Object *copy_of(Copier *copier, const Object *original)
{
    Object *copy = map_get_at(copier->copies, original);
    if (copy)
        return copy;
    bool has_edges = object_is_container(original) || original->kind == OBJECT_TENSOR;
    bool immutable = !has_edges && original->kind != OBJECT_BYTEARRAY;
    if (original->kind == OBJECT_STORAGE || (immutable && !copier->interner))
        return (Object *)original;

    copy = copy_shallow(copier, original);
    map_set_at(copier->copies_arena, copier->copies, original, copy);
    if (object_is_container(copy) && copy->members.count)
        copy->members.items =
            arena_copy(copier->scratch, copy->members.items, copy->members.count * sizeof(Member));
    if (has_edges)
        PUSH(copier->scratch, copier->unfinished, (Frame){.object = copy});
    return copy;
}

/* Moves the members out of scratch memory. Some keys are indexed by address, so this comes last. */
static void settle_members(Arena *arena, Object *copy)
{
    if (!object_is_mapping(copy))
        return;
    const Member *members = copy->members.items;
    size_t count = copy->members.count;
    object_clear(copy);
    if (count)
        RESERVE(arena, copy->members, count);
    for (size_t i = 0; i < count; i++)
        object_put(arena, copy, members[i].key, members[i].value);
}

static Object *copy_graph(Arena *arena, const Object *original, Map *copies, Interner *interner)
{
    if (!original)
        return NULL;
    Map own = {0};
    Arena *scratch = arena_child(arena);
    Copier copier = {arena, scratch, copies ? arena : scratch, copies ? copies : &own, interner, {0}};
    Object *root = copy_of(&copier, original);
    while (copier.unfinished.count && root) {
        Frame *frame = &copier.unfinished.items[copier.unfinished.count - 1];
        Object **target = edge_at(frame->object, frame->next_edge++).target;
        if (!target) {
            settle_members(arena, frame->object);
            copier.unfinished.count--;
        } else if (*target) {
            *target = copy_of(&copier, *target);
        }
        if (interner && copier.unfinished.count > MAX_NESTING)
            root = NULL;
    }
    arena_clear(scratch);
    return root;
}

Object *object_clone(Arena *arena, const Object *original, Map *copies)
{
    return copy_graph(arena, original, copies, NULL);
}

Object *object_detach(Arena *arena, const Object *original, Interner *interner)
{
    if (interner)
        return copy_graph(arena, original, NULL, interner);
    Interner own = {.scratch = arena_child(arena)};
    Object *copy = copy_graph(arena, original, NULL, &own);
    arena_clear(own.scratch);
    return copy;
}

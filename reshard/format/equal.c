/* Equality of graphs, by Hopcroft and Karp's method: two objects are taken for equal as soon as they are
 * first compared, and their classes merged. No object is opened twice, so cycles end and sharing costs
 * nothing.
 */
#include <errno.h>
#include <math.h>

#include "reshard/format/object.h"

typedef struct {
    const Object *a;
    const Object *b;
} Pair;

typedef struct {
    Arena *arena;
    Pair first;
    VECTOR(Pair) pending;
    Map leaders; /* from an object to another of its class, nearer the one that stands for it */
    bool equal;
} Comparison;

static bool is_number(const Object *object)
{
    return object->kind == OBJECT_BOOL || object->kind == OBJECT_INT || object->kind == OBJECT_FLOAT;
}

static bool numbers_equal(const Object *a, const Object *b)
{
    if (a->kind == OBJECT_FLOAT && b->kind == OBJECT_FLOAT)
        return a->real == b->real || (isnan(a->real) && isnan(b->real));
    int64_t x, y;
    return object_integer(a, &x) && object_integer(b, &y) && x == y;
}

/* Compares all but the objects that they refer to. */
static bool alike(const Object *a, const Object *b)
{
    if (is_number(a))
        return is_number(b) && numbers_equal(a, b);
    if (a->kind != b->kind && !(object_text(a) && object_text(b)) &&
        !(object_is_sequence(a) && object_is_sequence(b)))
        return false;
    if (object_has_bytes(a))
        return a->size == b->size && !memcmp(a->bytes, b->bytes, a->size);
    if (object_is_container(a))
        return a->items.count == b->items.count && a->members.count == b->members.count;
    switch (a->kind) {
    case OBJECT_GLOBAL:
        return object_is_global(a, b->module, b->name);
    case OBJECT_EXTENSION:
        return a->integer == b->integer;
    case OBJECT_STORAGE:
        return a->dtype == b->dtype && recipe_size(a->data) == recipe_size(b->data);
    case OBJECT_TENSOR:
        return a->tensor->dtype == b->tensor->dtype && shape_equal(a->tensor->shape, b->tensor->shape);
    default:
        return true;
    }
}

static const Object *leader_of(Comparison *comparison, const Object *object)
{
    const Object *leader = object;
    for (const Object *next; (next = map_get_at(&comparison->leaders, leader));)
        leader = next;
    while (object != leader) {
        const Object *next = map_get_at(&comparison->leaders, object);
        map_set_at(comparison->arena, &comparison->leaders, object, (void *)leader);
        object = next;
    }
    return leader;
}

static void expect(Comparison *comparison, const Object *a, const Object *b)
{
    if (a != b)
        PUSH(comparison->arena, comparison->pending, (Pair){a, b});
}

static void expect_contents(Comparison *comparison, const Object *a, const Object *b)
{
    expect(comparison, a->callable, b->callable);
    expect(comparison, a->arguments, b->arguments);
    expect(comparison, a->keywords, b->keywords);
    expect(comparison, a->setter, b->setter);
    expect(comparison, a->state, b->state);
    for (size_t i = 0; i < a->items.count; i++)
        expect(comparison, a->items.items[i], b->items.items[i]);
    for (size_t i = 0; i < a->members.count; i++) {
        const Member *member = &a->members.items[i];
        const Object *other = object_find(b, member->key);
        if (!other) { /* a key that cannot be looked up by value may still match in its place */
            expect(comparison, member->key, b->members.items[i].key);
            other = b->members.items[i].value;
        }
        expect(comparison, member->value, other);
    }
}

static void compare(void *argument)
{
    Comparison *comparison = argument;
    expect(comparison, comparison->first.a, comparison->first.b);
    while (comparison->pending.count) {
        Pair pair = comparison->pending.items[--comparison->pending.count];
        if (!pair.a || !pair.b)
            return;
        const Object *a = leader_of(comparison, pair.a);
        const Object *b = leader_of(comparison, pair.b);
        if (a == b)
            continue;
        if (!alike(a, b))
            return;
        if (!is_number(a))
            map_set_at(comparison->arena, &comparison->leaders, a, (void *)b);
        if (object_is_container(a))
            expect_contents(comparison, a, b);
    }
    comparison->equal = true;
}

bool object_equal(const Object *a, const Object *b)
{
    if (!a || !b || a == b)
        return a == b || (object_is_none(a) && object_is_none(b));
    if (!object_is_container(a))
        return alike(a, b);

    Error error;
    Comparison comparison = {.arena = arena_new(), .first = {a, b}};
    bool finished =
        comparison.arena ? attempt(compare, &comparison, &error) : error_set(&error, ENOMEM, "out of memory");
    arena_free(comparison.arena);
    if (!finished)
        refuse_with(&error);
    return comparison.equal;
}

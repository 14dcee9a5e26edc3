/* What the operators of expressions do. A result that makes no sense, or overflows, is null. */
#include <inttypes.h>
#include <math.h>

#include "reshard/rules/expr.h"

enum { MAX_TEXT = 4096 };

bool value_is_true(const Object *value)
{
    int64_t integer;
    return !object_is_none(value) && !(object_integer(value, &integer) && integer == 0);
}

/* Only a list of numbers is written out, since any other list may contain itself. */
static const char *list_text(Arena *arena, const Object *list)
{
    Buffer text = {0};
    FOR_EACH(item, list->items) {
        if (object_is_container(*item) || object_has_bytes(*item) || text.count > MAX_TEXT)
            return "an object";
        buffer_printf(arena, &text, "%s%s", text.count ? "," : "", value_text(arena, *item));
    }
    return arena_printf(arena, "[%s]", text.count ? text.items : "");
}

const char *value_text(Arena *arena, const Object *value)
{
    if (object_is_none(value))
        return "unknown";
    switch (value->kind) {
    case OBJECT_BOOL:
        return value->integer ? "true" : "false";
    case OBJECT_INT:
        return arena_printf(arena, "%" PRId64, value->integer);
    case OBJECT_FLOAT:
        return arena_printf(arena, "%g", value->real);
    case OBJECT_LIST:
        return list_text(arena, value);
    default:
        return object_text(value) ? object_text(value) : "an object";
    }
}

static bool as_real(const Object *value, double *real)
{
    bool whole = value->kind == OBJECT_INT || value->kind == OBJECT_BOOL;
    if (whole || value->kind == OBJECT_FLOAT)
        *real = whole ? (double)value->integer : value->real;
    return whole || value->kind == OBJECT_FLOAT;
}

static Object *apply_to_reals(Arena *arena, ExprKind kind, double a, double b)
{
    switch (kind) {
    case EXPR_AT_MOST:
        return object_bool(arena, a <= b);
    case EXPR_AT_LEAST:
        return object_bool(arena, a >= b);
    case EXPR_LESS:
        return object_bool(arena, a < b);
    case EXPR_MORE:
        return object_bool(arena, a > b);
    case EXPR_ADD:
        return object_float(arena, a + b);
    case EXPR_SUBTRACT:
        return object_float(arena, a - b);
    case EXPR_MULTIPLY:
        return object_float(arena, a * b);
    case EXPR_DIVIDE:
        return b == 0 ? NULL : object_float(arena, a / b);
    case EXPR_FLOOR_DIVIDE:
        return b != 0 && fabs(a / b) < 0x1p53 ? object_int(arena, (int64_t)floor(a / b)) : NULL;
    default:
        return NULL;
    }
}

static Object *apply_to_integers(Arena *arena, ExprKind kind, int64_t a, int64_t b)
{
    int64_t result;
    if (kind == EXPR_ADD)
        return __builtin_add_overflow(a, b, &result) ? NULL : object_int(arena, result);
    if (kind == EXPR_SUBTRACT)
        return __builtin_sub_overflow(a, b, &result) ? NULL : object_int(arena, result);
    if (kind == EXPR_MULTIPLY)
        return __builtin_mul_overflow(a, b, &result) ? NULL : object_int(arena, result);
    if (kind == EXPR_REMAINDER && b > 0)
        return object_int(arena, a % b);
    if (kind == EXPR_DIVIDE && b > 0 && a % b == 0)
        return object_int(arena, a / b);
    return apply_to_reals(arena, kind, (double)a, (double)b);
}

Object *expr_apply(Arena *arena, ExprKind kind, Object *left, Object *right)
{
    if (kind == EXPR_EQUAL || kind == EXPR_UNEQUAL) {
        bool equal = left && right ? object_equal(left, right) : left == right;
        return object_bool(arena, equal == (kind == EXPR_EQUAL));
    }
    if (!left || !right)
        return NULL;
    if (left->kind == OBJECT_INT && right->kind == OBJECT_INT)
        return apply_to_integers(arena, kind, left->integer, right->integer);

    double a;
    double b;
    if (as_real(left, &a) && as_real(right, &b))
        return apply_to_reals(arena, kind, a, b);
    if (kind != EXPR_ADD || !object_text(left))
        return NULL;
    const char *joined = arena_printf(arena, "%s%s", object_text(left), value_text(arena, right));
    return strlen(joined) > MAX_TEXT ? NULL : object_string(arena, joined);
}

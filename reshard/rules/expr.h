/* The expressions of rules files, such as
 *
 *     key('args.num_query_groups') ?? config('config.json', 'num_key_value_heads') ?? heads
 *
 * From loosest to tightest: `c ? a : b`, `||`, `&&`, `== != < <= > >=`, `??`, `+ -`, `* / // %`, `!` and `-`.
 * Values are objects. NULL is the language's null: what is not known. It spreads through arithmetic, counts
 * as false, and `a ?? b` replaces it.
 */
#pragma once

#include "reshard/format/object.h"

typedef enum {
    EXPR_CONSTANT,
    EXPR_FACT,
    EXPR_CALL,
    EXPR_LIST,
    EXPR_CHOOSE,
    EXPR_OR,
    EXPR_AND,
    EXPR_EQUAL,
    EXPR_UNEQUAL,
    EXPR_AT_MOST,
    EXPR_AT_LEAST,
    EXPR_LESS,
    EXPR_MORE,
    EXPR_DEFAULT,
    EXPR_ADD,
    EXPR_SUBTRACT,
    EXPR_MULTIPLY,
    EXPR_FLOOR_DIVIDE,
    EXPR_DIVIDE,
    EXPR_REMAINDER,
    EXPR_NOT,
} ExprKind;

typedef struct Expr {
    ExprKind kind;
    Object *constant;
    const char *name; /* of a fact or a function */
    VECTOR(const struct Expr *) operands;
} Expr;

/* `place` says where the text stands, for a refusal. */
const Expr *expr_parse(Arena *arena, const char *text, const char *place);
const Expr *expr_constant(Arena *arena, Object *value);
Expr *expr_new(Arena *arena, ExprKind kind, const Expr *first,
               const Expr *second); /* NULL: no such operand */

static inline bool expr_is_null(const Expr *expr)
{
    return expr->kind == EXPR_CONSTANT && !expr->constant;
}

/* Applies a comparison or an arithmetic operator. */
Object *expr_apply(Arena *arena, ExprKind kind, Object *left, Object *right);
bool value_is_true(const Object *value);
const char *value_text(Arena *arena, const Object *value);

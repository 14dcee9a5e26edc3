#include "reshard/rules/expr.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

/* Every recursion over an expression is bounded by its length. */
enum { MAX_EXPRESSION = 2000 };

typedef struct {
    Arena *arena;
    const char *text;
    const char *next;
    const char *place;
} ExprParser;

/* An operator comes before any that its spelling begins with. */
static const struct {
    const char *spelling;
    int level;
    ExprKind kind;
} operators[] = {
    {"||", 1, EXPR_OR},           {"&&", 2, EXPR_AND},      {"==", 3, EXPR_EQUAL},    {"!=", 3, EXPR_UNEQUAL},
    {"<=", 3, EXPR_AT_MOST},      {">=", 3, EXPR_AT_LEAST}, {"<", 3, EXPR_LESS},      {">", 3, EXPR_MORE},
    {"??", 4, EXPR_DEFAULT},      {"+", 5, EXPR_ADD},       {"-", 5, EXPR_SUBTRACT},  {"*", 6, EXPR_MULTIPLY},
    {"//", 6, EXPR_FLOOR_DIVIDE}, {"/", 6, EXPR_DIVIDE},    {"%", 6, EXPR_REMAINDER},
};

_Noreturn static void expected(const ExprParser *parser, const char *what)
{
    refuse("%s: expected %s at character %d of \"%s\"", parser->place, what,
           (int)(parser->next - parser->text) + 1, parser->text);
}

static bool looking_at(ExprParser *parser, const char *token)
{
    parser->next += strspn(parser->next, " \t\r\n");
    return !strncmp(parser->next, token, strlen(token));
}

static bool accept(ExprParser *parser, const char *token)
{
    bool found = looking_at(parser, token);
    if (found)
        parser->next += strlen(token);
    return found;
}

static void expect(ExprParser *parser, const char *token)
{
    if (!accept(parser, token))
        expected(parser, arena_printf(parser->arena, "`%s`", token));
}

Expr *expr_new(Arena *arena, ExprKind kind, const Expr *first, const Expr *second)
{
    Expr *expr = NEW(arena, Expr);
    expr->kind = kind;
    if (first)
        PUSH(arena, expr->operands, first);
    if (second)
        PUSH(arena, expr->operands, second);
    return expr;
}

const Expr *expr_constant(Arena *arena, Object *value)
{
    Expr *expr = expr_new(arena, EXPR_CONSTANT, NULL, NULL);
    expr->constant = object_is_none(value) ? NULL : value;
    return expr;
}

static const Expr *parse_choice(ExprParser *parser);

static const Expr *parse_operands(ExprParser *parser, Expr *expr, const char *close)
{
    while (!accept(parser, close)) {
        if (expr->operands.count && !accept(parser, ","))
            expected(parser, arena_printf(parser->arena, "`,` or `%s`", close));
        PUSH(parser->arena, expr->operands, parse_choice(parser));
    }
    return expr;
}

static const Expr *parse_number(ExprParser *parser)
{
    char *integer_end;
    char *real_end;
    double real = strtod(parser->next, &real_end);
    errno = 0;
    int64_t integer = strtoll(parser->next, &integer_end, 10);
    bool whole = integer_end == real_end && !errno;
    parser->next = real_end;
    Arena *arena = parser->arena;
    return expr_constant(arena, whole ? object_int(arena, integer) : object_float(arena, real));
}

static const Expr *parse_string(ExprParser *parser)
{
    const char *start = parser->next;
    parser->next += strcspn(start, "'");
    char *text = arena_copy(parser->arena, start, (size_t)(parser->next - start));
    expect(parser, "'");
    return expr_constant(parser->arena, object_string(parser->arena, text));
}

static const Expr *parse_name(ExprParser *parser)
{
    Arena *arena = parser->arena;
    const char *start = parser->next;
    parser->next += *start == '$';
    while (isalnum((unsigned char)*parser->next) || *parser->next == '_')
        parser->next++;
    const char *name = arena_copy(arena, start, (size_t)(parser->next - start));
    if (!*name)
        expected(parser, "a value (text goes in 'single quotes')");
    if (!strcmp(name, "null"))
        return expr_constant(arena, NULL);
    if (!strcmp(name, "true") || !strcmp(name, "false"))
        return expr_constant(arena, object_bool(arena, *name == 't'));

    Expr *expr = expr_new(arena, accept(parser, "(") ? EXPR_CALL : EXPR_FACT, NULL, NULL);
    expr->name = name;
    return expr->kind == EXPR_CALL ? parse_operands(parser, expr, ")") : expr;
}

static const Expr *parse_value(ExprParser *parser)
{
    Arena *arena = parser->arena;
    if (accept(parser, "!"))
        return expr_new(arena, EXPR_NOT, parse_value(parser), NULL);
    if (accept(parser, "-"))
        return expr_new(arena, EXPR_SUBTRACT, expr_constant(arena, object_int(arena, 0)),
                        parse_value(parser));
    if (accept(parser, "["))
        return parse_operands(parser, expr_new(arena, EXPR_LIST, NULL, NULL), "]");
    if (accept(parser, "'"))
        return parse_string(parser);
    if (accept(parser, "(")) {
        const Expr *inner = parse_choice(parser);
        expect(parser, ")");
        return inner;
    }
    return isdigit((unsigned char)*parser->next) ? parse_number(parser) : parse_name(parser);
}

static const Expr *parse_operators(ExprParser *parser, int level)
{
    const Expr *left = parse_value(parser);
    for (;;) {
        size_t i = 0;
        while (i < COUNT_OF(operators) && !looking_at(parser, operators[i].spelling))
            i++;
        if (i == COUNT_OF(operators) || operators[i].level < level)
            return left;
        expect(parser, operators[i].spelling);
        left =
            expr_new(parser->arena, operators[i].kind, left, parse_operators(parser, operators[i].level + 1));
    }
}

static const Expr *parse_choice(ExprParser *parser)
{
    const Expr *condition = parse_operators(parser, 1);
    if (!accept(parser, "?"))
        return condition;
    Expr *choice = expr_new(parser->arena, EXPR_CHOOSE, condition, parse_choice(parser));
    expect(parser, ":");
    PUSH(parser->arena, choice->operands, parse_choice(parser));
    return choice;
}

const Expr *expr_parse(Arena *arena, const char *text, const char *place)
{
    if (strlen(text) > MAX_EXPRESSION)
        refuse("%s: an expression has at most %d characters; split it into facts", place, MAX_EXPRESSION);
    ExprParser parser = {arena, text, text, place};
    const Expr *expr = parse_choice(&parser);
    if (*parser.next)
        expected(&parser, "an operator");
    return expr;
}

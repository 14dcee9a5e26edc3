#include "reshard/rules/facts.h"

enum { MAX_DEPTH = 400 };

static const char *const built_in[] = {
    "mp",
    "pp",
    "vpp",
    "ep",
    "dp",
    "source_mp",
    "source_pp",
    "source_vpp",
    "source_ep",
    "source_dp",
    "qkv",
    "heads",
    "kv_heads",
    "vocab",
    "vocab_multiple",
    "vocab_fixed",
    "padded_vocab",
    "dialect",
    "view_dtype",
    "descriptor_version",
    "supplied",
    "$model_types",
    "$layer",
    "$as",
    "$quant",
    "$quant_bits",
    "$quant_is_packed",
    "$block_rows",
    "$block_columns",
    "$unquantized",
    "$group_size",
    "$ignored",
    "$resumes",
    "$is_distributed_view",
};

bool fact_is_built_in(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(built_in); i++)
        if (!strcmp(built_in[i], name))
            return true;
    return false;
}

void facts_give(Facts *facts, const char *name, Object *value)
{
    if (value)
        map_set(facts->arena, &facts->known, name, value);
}

void facts_give_count(Facts *facts, const char *name, int64_t count)
{
    if (count)
        facts_give(facts, name, object_int(facts->arena, count));
}

Object *facts_get(Facts *facts, const char *name)
{
    Object *value = map_get(&facts->known, name);
    if (!value) {
        if (facts->depth > MAX_DEPTH)
            refuse("the rules define the fact `%s` in terms of itself", name);
        const char *outer = facts->assumption;
        facts->assumption = NULL;
        value = facts_evaluate_in_layer(facts, map_get(facts->definitions, name), -1);
        facts_give(facts, name, value ? value : object_none(facts->arena));
        if (facts->assumption)
            map_set(facts->arena, &facts->assumed, name, (void *)facts->assumption);
        facts->assumption = outer;
    }
    if (!facts->assumption)
        facts->assumption = map_get(&facts->assumed, name);
    return object_is_none(value) ? NULL : value;
}

const char *facts_assumption(Facts *facts, const char *name)
{
    return facts_get(facts, name) ? map_get(&facts->assumed, name) : NULL;
}

int64_t facts_count(Facts *facts, const char *name)
{
    Object *value = facts_get(facts, name);
    int64_t count = 0;
    if (object_text(value))
        refuse("`%s` comes out as the text \"%s\", which is not a count; write it without quotes", name,
               object_text(value));
    if (value && (!object_integer(value, &count) || count <= 0 || count > INT32_MAX))
        refuse("`%s` comes out as %s, which is not a count; give it as an option or in a rules file", name,
               value_text(facts->arena, value));
    return count;
}

static Object *evaluate_list(Facts *facts, const Expr *expr)
{
    Object *list = object_container(facts->arena, OBJECT_LIST);
    FOR_EACH(operand, expr->operands) {
        Object *item = facts_evaluate(facts, *operand);
        if (!item)
            return NULL;
        object_append(facts->arena, list, item);
    }
    return list;
}

static Object *evaluate_operator(Facts *facts, const Expr *expr)
{
    const Expr *const *operands = expr->operands.items;
    Object *first = facts_evaluate(facts, operands[0]);
    bool holds = value_is_true(first);
    switch (expr->kind) {
    case EXPR_NOT:
        return object_bool(facts->arena, !holds);
    case EXPR_CHOOSE:
        return facts_evaluate(facts, operands[holds ? 1 : 2]);
    case EXPR_OR:
        return object_bool(facts->arena, holds || value_is_true(facts_evaluate(facts, operands[1])));
    case EXPR_AND:
        return object_bool(facts->arena, holds && value_is_true(facts_evaluate(facts, operands[1])));
    case EXPR_DEFAULT:
        return first ? first : facts_evaluate(facts, operands[1]);
    default:
        return expr_apply(facts->arena, expr->kind, first, facts_evaluate(facts, operands[1]));
    }
}

Object *facts_evaluate(Facts *facts, const Expr *expr)
{
    if (!expr || expr->kind == EXPR_CONSTANT)
        return expr ? expr->constant : NULL;
    facts->depth++;
    Object *value = expr->kind == EXPR_FACT
                        ? (strcmp(expr->name, "$layer") ? facts_get(facts, expr->name) : facts->layer)
                    : expr->kind == EXPR_CALL ? facts_call(facts, expr)
                    : expr->kind == EXPR_LIST ? evaluate_list(facts, expr)
                                              : evaluate_operator(facts, expr);
    facts->depth--;
    return object_is_none(value) ? NULL : value;
}

Object *facts_evaluate_in_layer(Facts *facts, const Expr *expr, int64_t layer)
{
    Object *outer = facts->layer;
    facts->layer = layer < 0 ? NULL : object_int(facts->arena, layer);
    Object *value = facts_evaluate(facts, expr);
    facts->layer = outer;
    return value;
}

const char *facts_format(Facts *facts, const char *text)
{
    Arena *arena = facts->arena;
    Buffer out = {0};
    for (const char *open, *close; (open = strchr(text, '{')) && (close = strchr(open, '}'));
         text = close + 1) {
        size_t length = (size_t)(close - open) - 1;
        bool padded = length > 3 && !memcmp(close - 3, ":02", 3);
        const char *name = arena_copy(arena, open + 1, padded ? length - 3 : length);
        bool is_fact = fact_is_built_in(name) || map_get(facts->definitions, name);
        buffer_append(arena, &out, text, (size_t)((is_fact ? open : close + 1) - text));
        const char *value = is_fact ? value_text(arena, facts_get(facts, name)) : "";
        buffer_printf(arena, &out, "%s%s", padded && strlen(value) == 1 ? "0" : "", value);
    }
    buffer_printf(arena, &out, "%s", text);
    return out.items;
}

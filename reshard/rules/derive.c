/* The rules that follow from an architecture: a tensor is cut as the canonical tensors in it are. */
#include "reshard/rules/parser.h"

/* The pattern with `text` in place of its `*`. */
static const char *fill_star(Arena *arena, const char *pattern, const char *text)
{
    const char *star = strchr(pattern, '*');
    return star ? arena_printf(arena, "%.*s%s%s", (int)(star - pattern), pattern, text, star + 1) : pattern;
}

/* What the pattern's `*` stands for in the name, which is itself a pattern; NULL if they do not match. */
static const char *star_text(Arena *arena, const char *pattern, const char *name)
{
    size_t before = strcspn(pattern, "*");
    if (strncmp(pattern, name, before) != 0 || !pattern[before])
        return strcmp(pattern, name) ? NULL : "";
    const char *after = pattern + before + 1;
    const char *rest = name + before;
    bool ends_alike = strlen(rest) >= strlen(after) && !strcmp(rest + strlen(rest) - strlen(after), after);
    return ends_alike ? arena_copy(arena, rest, strlen(rest) - strlen(after)) : NULL;
}

/* Wrappers and heads put any prefix before a model's names. */
static Strings patterns_of(Arena *arena, const char *name)
{
    static const char layer[] = "{layer}";
    const char *number = strstr(name, layer);
    Strings patterns = {0};
    PUSH(arena, patterns, number ? arena_printf(arena, "*%s", number + strlen(layer)) : name);
    if (!number)
        PUSH(arena, patterns, arena_printf(arena, "*.%s", name));
    return patterns;
}

/* Whether the fused tensors follow each other whole, rather than alternate by groups. */
static bool is_in_sections(const NameRule *name)
{
    int64_t groups;
    return !name->groups || (name->groups->kind == EXPR_CONSTANT &&
                             object_integer(name->groups->constant, &groups) && groups == 1);
}

static bool holds_several(const char *unit, const char *other)
{
    return !strcmp(unit, "kv_heads") && !strcmp(other, "heads");
}

/* What a cut of the fused tensor may not divide. Groups hold whole heads, and key-value heads divide the
 * heads. */
static const char *coarsest_unit(Parser *parser, const NameRule *name, const CanonicalRule *const *held)
{
    if (name->groups && name->groups->kind == EXPR_FACT)
        return name->groups->name;
    if (!is_in_sections(name)) {
        const char *fact = arena_printf(parser->arena, "groups of %s", name->name);
        define_fact(parser, fact, name->groups);
        return fact;
    }
    const char *unit = NULL;
    for (size_t i = 0; i < name->holds.count; i++) {
        const char *own = held[i]->cut.unit;
        if (!own || (unit && !strcmp(own, unit)) || (unit && holds_several(unit, own)))
            continue;
        if (unit && !holds_several(own, unit))
            refuse("%s: one tensor cannot hold both %s and %s; give them one unit", name->place, unit, own);
        unit = own;
    }
    return unit;
}

/* Equal sections are cut alike whatever their size, so that need not be known. */
static void simplify_sections(Arena *arena, Rule *rule)
{
    FOR_EACH(size, rule->sections)
        if ((*size)->kind != EXPR_FACT || strcmp((*size)->name, rule->sections.items[0]->name) != 0)
            return;
    FOR_EACH(size, rule->sections)
        *size = expr_constant(arena, object_int(arena, 1));
}

static Rule fuse(Parser *parser, const NameRule *name, const CanonicalRule *const *held)
{
    Arena *arena = parser->arena;
    size_t count = name->holds.count;
    Rule rule = held[count - 1]->cut;
    const Expr *rows = NULL;
    for (size_t i = 0; i < count; i++) {
        const Expr *own = held[i]->shape->operands.items[0];
        const Expr *axis = held[i]->cut.axis;
        if (!axis != !rule.axis || (axis && !object_equal(axis->constant, rule.axis->constant)))
            refuse("%s: %s and %s are cut differently, so one tensor cannot hold both", name->place,
                   held[i]->name, held[count - 1]->name);
        rows = rows && !name->is_stacked ? expr_new(arena, EXPR_ADD, rows, own) : own;
        if (count > 1 && is_in_sections(name) && !name->is_stacked && axis && !value_is_true(axis->constant))
            PUSH(arena, rule.sections, own);
    }
    simplify_sections(arena, &rule);
    if (rule.axis)
        rule.unit = coarsest_unit(parser, name, held);
    PUSH(arena, rule.shape, rule.is_vocab || name->lead_rows ? NULL : rows);
    for (size_t axis = 1; axis < held[0]->shape->operands.count; axis++)
        PUSH(arena, rule.shape, held[0]->shape->operands.items[axis]);
    return rule;
}

static void transpose(Arena *arena, Rule *rule)
{
    const Expr *rows = rule->shape.items[0];
    rule->shape.items[0] = rule->shape.items[1];
    rule->shape.items[1] = rows;
    if (rule->axis)
        rule->axis = expr_constant(arena, object_int(arena, !value_is_true(rule->axis->constant)));
}

/* Its size is not predicted. */
static void add_first_axis(Arena *arena, Rule *rule)
{
    Rule item = *rule;
    memset(&rule->shape, 0, sizeof rule->shape);
    PUSH(arena, rule->shape, NULL);
    FOR_EACH(size, item.shape)
        PUSH(arena, rule->shape, *size);
    if (rule->axis)
        rule->axis = expr_new(arena, EXPR_ADD, rule->axis, expr_constant(arena, object_int(arena, 1)));
}

void derive_rules(Parser *parser, const NameRule *name, const CanonicalRules *tensors)
{
    Arena *arena = parser->arena;
    FOR_EACH(tensor, *tensors) {
        const char *text = name->holds.count ? star_text(arena, name->holds.items[0], tensor->name) : NULL;
        const CanonicalRule *held[MAX_FUSED];
        size_t found = 0;
        while (text && found < name->holds.count &&
               (held[found] = canonical_named(tensors, fill_star(arena, name->holds.items[found], text))))
            found++;
        if (!found || found < name->holds.count)
            continue;
        Rule rule = fuse(parser, name, held);
        if (name->transposed && rule.shape.count == 2)
            transpose(arena, &rule);
        for (int axes = name->is_stacked + name_stacks_experts(name); axes--;)
            add_first_axis(arena, &rule);
        if (rule.shape.count > MAX_AXES)
            refuse("%s: a tensor has at most %d axes", name->place, MAX_AXES);
        rule.place = name->place;
        rule.patterns = patterns_of(arena, fill_star(arena, name->name, text));
        rule.condition = name->condition;
        rule.is_users = false;
        rule.is_derived = true;
        PUSH(arena, parser->family->rules, rule);
    }
}

#include "reshard/rules/family.h"

#include "reshard/base/pattern.h"

bool family_names(const Family *family, const char *tensor)
{
    FOR_EACH(rule, family->rules)
        if (pattern_match_any(&rule->patterns, tensor, NULL))
            return true;
    return false;
}

const Rule *family_rule(const Family *family, Facts *facts, const char *tensor)
{
    FOR_EACH(rule, family->rules)
        if (pattern_match_any(&rule->patterns, tensor, NULL) &&
            (!rule->condition || value_is_true(facts_evaluate(facts, rule->condition))))
            return rule;
    return NULL;
}

static void evaluate_sections(const Rule *rule, Facts *facts, const char *tensor, Cut *cut)
{
    int64_t divisor = 0;
    FOR_EACH(section, rule->sections) {
        int64_t size;
        if (!object_integer(facts_evaluate(facts, *section), &size) || size <= 0 || size > INT32_MAX)
            refuse("%s: the size of a section of %s is not known; give heads= and kv_heads=, or fix the rule",
                   rule->place, tensor);
        cut->sections[cut->section_count++] = size;
        divisor = greatest_common_divisor(size, divisor);
    }
    for (int64_t i = 0; divisor > 1 && i < cut->section_count; i++)
        cut->sections[i] /= divisor;
    if (!cut->section_count)
        cut->sections[cut->section_count++] = 1;
}

static int64_t evaluate_axis(const Rule *rule, const Expr *expr, Facts *facts, const char *tensor,
                             const Shape *shape)
{
    Object *value = facts_evaluate(facts, expr);
    int64_t axis;
    if (!object_integer(value, &axis) || axis < 0 || axis >= shape->axes)
        refuse("%s: %s has shape %s, and so no axis %s; fix that in rules=FILE", rule->place, tensor,
               shape_text(facts->arena, shape), value_text(facts->arena, value));
    return axis;
}

Cut *rule_cut(const Rule *rule, Facts *facts, const char *tensor, const Shape *shape)
{
    Cut *shared = map_get_at(&facts->cuts, rule);
    if (shared && shared->axis < shape->axes && (!shared->is_vocab || shared->vocab_axis < shape->axes))
        return shared;
    Cut cut = {.axis = NOT_CUT, .copies = rule->copies, .unit = rule->unit, .is_vocab = rule->is_vocab};
    if (rule->axis) {
        cut.axis = evaluate_axis(rule, rule->axis, facts, tensor, shape);
        cut.vocab_axis =
            rule->vocab_axis ? evaluate_axis(rule, rule->vocab_axis, facts, tensor, shape) : cut.axis;
        cut.units = rule->unit ? facts_count(facts, rule->unit) : 0;
        evaluate_sections(rule, facts, tensor, &cut);
    }
    map_set_at(facts->arena, &facts->cuts, rule, shared = arena_copy(facts->arena, &cut, sizeof cut));
    return shared;
}

const char *checks_failure(const Checks *checks, Facts *facts)
{
    FOR_EACH(check, *checks)
        if (!value_is_true(facts_evaluate(facts, check->condition)))
            return facts_format(facts, check->message);
    return NULL;
}

const Expr *assignment_of(const Assignments *assignments, const char *path)
{
    FOR_EACH(assignment, *assignments)
        if (!strcmp(assignment->path, path))
            return assignment->value;
    return NULL;
}

const Family *family_of_type(const Family *family, const Object *model_type)
{
    const Variant *found = NULL;
    FOR_EACH(variant, family->variants)
        if (variant->model_type && object_text(model_type) &&
            !strcmp(variant->model_type, object_text(model_type)))
            found = variant;
    return found ? variant_family(found) : family;
}

const Family *family_of_architecture(const Family *family, const char *name)
{
    FOR_EACH(variant, family->variants)
        if (name && variant->architecture && !strcmp(variant->architecture, name))
            return variant_family(variant);
    return NULL;
}

void assignments_make(Facts *facts, const Assignments *assignments, Object *root)
{
    Arena *arena = facts->arena;
    FOR_EACH(assignment, *assignments) {
        Object *value = facts_evaluate(facts, assignment->value);
        const char *path = assignment->path;
        if (!value && strchr(path, '?'))
            continue;
        Object *holder = root;
        for (const char *dot; (dot = strchr(path, '.')); path = dot + 1) {
            const char *key = arena_copy(arena, path, (size_t)(dot - path));
            if (!object_is_container(object_get(holder, key)))
                object_set(arena, holder, key,
                           strcmp(key, "args") ? object_container(arena, OBJECT_DICT)
                                               : object_namespace(arena));
            holder = object_get(holder, key);
        }
        object_set(arena, holder, arena_copy(arena, path, strcspn(path, "?")),
                   value ? object_clone(arena, value, NULL) : object_none(arena));
    }
}

#include "reshard/family/family.h"

#include "reshard/family/pattern.h"

const Rule *family_rule(const Family *family, Facts *facts, const char *tensor)
{
    FOR_EACH(rule, family->rules)
        if (pattern_match_any(&rule->patterns, tensor, NULL) &&
            (!rule->condition || value_is_true(facts_evaluate(facts, rule->condition))))
            return rule;
    return NULL;
}

const char *checks_failure(const Checks *checks, Facts *facts)
{
    FOR_EACH(check, *checks)
        if (!value_is_true(facts_evaluate(facts, check->condition)))
            return facts_format(facts, check->message);
    return NULL;
}

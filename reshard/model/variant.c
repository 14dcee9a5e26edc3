#include "reshard/model/variant.h"

static bool contradicts(const Architecture *architecture, Facts *facts)
{
    FOR_EACH(fixed, architecture->fixed) {
        const Object *wanted = facts_evaluate(facts, fixed->value);
        const Object *own = facts_get(facts, fixed->path);
        if (wanted && own && !object_equal(wanted, own))
            return true;
    }
    return false;
}

/* How many of the variant's own tensors and settings the model has. A setting that contradicts the variant
 * rules it out, unless the model has tensors that only this variant has; as= then refuses that setting. */
static size_t count_signs(Arena *arena, const Model *model, const Family *variant)
{
    const Architecture *architecture = &variant->architecture;
    FOR_EACH(pattern, architecture->needed_names)
        if (!evidence_find(&model->evidence, *pattern))
            return 0;
    Facts facts = model_facts_for(arena, model, variant, &model->sizes);
    size_t count = 0;
    FOR_EACH(pattern, architecture->own_names)
        count += evidence_find(&model->evidence, *pattern) != NULL;
    /* Then the model has no configuration, and its settings are only defaults. */
    if (variant->framework.has_model_types)
        return count;
    FOR_EACH(setting, architecture->settings)
        count += setting_is_on(setting, &facts) && value_is_true(facts_get(&facts, setting->name));
    return count && contradicts(architecture, &facts) ? architecture->needed_names.count > 0 : count;
}

const Family *model_variant(Arena *arena, const Model *model, const Family *family)
{
    Facts facts = model_facts_for(arena, model, family, &model->sizes);
    const Object *type = family->framework.has_model_types ? facts_get(&facts, "model_type") : NULL;
    if (type)
        return family_of_type(family, type);
    const Family *best = family;
    size_t most = count_signs(arena, model, family);
    FOR_EACH(entry, family->variants) {
        const Family *variant = variant_family(entry);
        size_t count = count_signs(arena, model, variant);
        if (count > most || (count == most && variant->architecture.distance < best->architecture.distance)) {
            best = variant;
            most = count;
        }
    }
    return best;
}

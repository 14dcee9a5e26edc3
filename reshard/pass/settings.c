/* The values that describe a source's model: from its own files, from config=, or assumed. */
#include "reshard/model/supplied.h"
#include "reshard/pass/canonical.h"

static Facts facts_of(Arena *arena, const Model *source)
{
    Facts facts = model_facts_of_wholes(arena, source);
    facts_give(&facts, "drops_padding", object_bool(arena, true));
    return facts;
}

static bool is_given_as_option(Arena *arena, const Model *source, const char *fact)
{
    for (OptionKey key = KEY_HEADS; key <= KEY_VOCAB; key++)
        if (!strcmp(key_names[key], fact))
            return model_option(arena, source, key);
    return false;
}

static void check_same_kind(const Model *source, const Supplied *supplied, Facts *const facts[2])
{
    const Architecture *both[] = {&source->family->architecture, &supplied->family->architecture};
    for (int i = 0; i < 2; i++)
        FOR_EACH(setting, both[i]->settings)
            if (setting_is_on(setting, facts[i]) && !architecture_setting(both[!i], setting->name))
                refuse("%s describes a %s model, but %s was read as a model of the family %s, and the two "
                       "differ in %s; give this model's config.json, or its family with family=",
                       supplied->label, both[1]->name, source->label, source->family->name, setting->name);
}

/* Settings that leave the output as it is, such as tying, are the source's where it has them. */
static void override_by_config(Conversion *conversion, const Supplied *supplied)
{
    Facts *facts = &conversion->facts;
    Arena *arena = facts->arena;
    Facts own = facts_of(arena, conversion->source);
    Facts config = supplied_facts(arena, supplied);
    check_same_kind(conversion->source, supplied, (Facts *[]){&own, &config});
    FOR_EACH(setting, supplied->family->architecture.settings) {
        if (is_given_as_option(arena, conversion->source, setting->name))
            continue;
        bool matters = value_is_true(facts_evaluate(&config, setting->matters));
        if (matters)
            supplied_compare(conversion->source, &own, setting->name, conversion->doubts);
        if (matters || !facts_get(&own, setting->name))
            facts_give(facts, setting->name, object_get(supplied->settings, setting->name));
    }
}

/* JSON may spell a size 48.0, which neither a shape nor a target's loader takes. */
static void make_sizes_integers(Facts *facts)
{
    static const char *const sizes[] = {"num_layers", "hidden_size", "heads",      "kv_heads",
                                        "head_size",  "mlp_size",    "vocab",      "max_positions",
                                        "window",     "experts",     "expert_size"};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const Object *size = facts_get(facts, sizes[i]);
        if (size && (object_text(size) || (size->kind == OBJECT_FLOAT && size->real != 0)))
            facts_give_count(facts, sizes[i], facts_count(facts, sizes[i]));
    }
}

void settings_find_facts(Arena *arena, Conversion *conversion)
{
    const Supplied *supplied = conversion->source->evidence.supplied;
    conversion->facts = facts_of(arena, conversion->source);
    if (supplied && !supplied->stands_in)
        override_by_config(conversion, supplied);
    make_sizes_integers(&conversion->facts);
}

/* One doubt for each reason. */
static void doubt_assumptions(Conversion *conversion)
{
    Facts *facts = &conversion->facts;
    Arena *arena = facts->arena;
    FOR_EACH(first, conversion->canonical->essential) {
        const char *reason = facts_assumption(facts, *first);
        Buffer values = {0};
        FOR_EACH(name, conversion->canonical->essential) {
            const char *its_reason = facts_assumption(facts, *name);
            if (reason && its_reason && !strcmp(reason, its_reason))
                buffer_printf(arena, &values, "%s%s=%s", values.count ? ", " : "", *name,
                              value_text(arena, facts_get(facts, *name)));
        }
        if (reason)
            doubts_add(arena, conversion->doubts,
                       "%s: as=%s assumes %s, but %s; give config=PATH, or the values under \"facts\" in "
                       "rules=FILE",
                       conversion->source->label, conversion->as, values.items, reason);
    }
}

void settings_read(Conversion *conversion)
{
    Facts *facts = &conversion->facts;
    Arena *arena = facts->arena;
    Buffer unknown = {0};
    FOR_EACH(setting, conversion->source->family->architecture.settings) {
        Object *value = facts_get(facts, setting->name);
        if (value)
            object_set(arena, conversion->canonical->settings, setting->name, value);
        if (!value_is_true(facts_evaluate(facts, setting->matters)))
            continue;
        PUSH(arena, conversion->canonical->essential, setting->name);
        if (!value)
            buffer_printf(arena, &unknown, "%s%s", unknown.count ? ", " : "", setting->name);
    }
    if (unknown.count)
        refuse(
            "%s does not record %s, which as=%s must know; give config=PATH, or heads=, kv_heads= and vocab= "
            "as options and the others under \"facts\" in rules=FILE",
            conversion->source->label, unknown.items, conversion->as);
    doubt_assumptions(conversion);
}

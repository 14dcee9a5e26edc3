/* An architecture is a model's canonical tensors and its settings, whatever program saved it.
 *
 * Its file lists what differs from the architecture that it extends, and has a section for each framework
 * that has other names for that. A family is read once for each architecture that its framework can hold,
 * with that section ahead of its own files; these are its variants.
 */
#pragma once

#include "reshard/rules/clauses.h"
#include "reshard/rules/rule.h"

/* A fact that describes the model. */
typedef struct {
    const char *name;
    const Expr *matters; /* whether the model's output depends on it; if not, it may be unknown or be lost */
    bool is_added;       /* the base architecture lacks it */
} SettingRule;

/* A whole, unfused tensor; [out, in] if it is a matrix. A name with {layer} stands for one in every layer,
 * and one with {expert} for each expert's. */
typedef struct {
    const char *name;
    const Expr *condition; /* which may use `$layer`; NULL: always */
    const Expr *shape;
    Rule cut; /* with no patterns. A family may store more rows of a vocabulary */
    bool is_added;
} CanonicalRule;

typedef VECTOR(CanonicalRule) CanonicalRules;

typedef struct {
    const char *name; /* NULL if it comes from "traits" and "parts" alone */
    size_t distance;  /* from the base: how many it extends, and how many settings it adds */
    VECTOR(SettingRule) settings;
    Assignments fixed; /* the value that a setting must have; null for any */
    CanonicalRules tensors;

    /* How the family's framework shows that a model is of this architecture. */
    const char *model_type; /* in its configuration, or NULL */
    Strings own_names;      /* patterns of tensors, where no setting shows them */
    Strings needed_names;   /* those of them that it adds to the base, and always has */
} Architecture;

/* A program whose names architectures can give. */
typedef struct {
    const char *name;
    const char *configuration; /* a JSON file, or else the key of a shard */
    const char *layer_prefix;  /* the pattern before the name of a layer's tensor */
    bool has_model_types;      /* its configuration names the architecture, and leaves out what that fixes */
    bool states_cuts;          /* its families have rules for all tensors of the built-in architectures */
} Framework;

/* Each returns NULL if there is none of that name. */
const SettingRule *architecture_setting(const Architecture *architecture, const char *name);
const CanonicalRule *canonical_named(const CanonicalRules *tensors, const char *name);

/* Whether the base architecture lacks this setting, and it matters to the model of these facts. An added
 * setting that does not matter counts as absent. */
static inline bool setting_is_on(const SettingRule *setting, Facts *facts)
{
    return setting->is_added && value_is_true(facts_evaluate(facts, setting->matters));
}

/* Uses of expressions that several sections of a rules file share. */
#pragma once

#include "reshard/rules/facts.h"

typedef struct {
    const Expr *condition;
    const char *message; /* for facts_format(), if the condition fails */
    const char *unless;  /* of a doubt: the option or fact by which the user settles it, or NULL */
} Check;

typedef struct {
    const char *path; /* as for object_path(); after a `+` it is made if it is missing */
    const Expr *value;
} Assignment;

typedef VECTOR(Check) Checks;
typedef VECTOR(Assignment) Assignments;

typedef struct {
    const char *file; /* relative to the shards' folder */
    Assignments assignments;
} ConfigRewrite;

typedef VECTOR(ConfigRewrite) ConfigRewrites;

/* NULL if none has this path. */
const Expr *assignment_of(const Assignments *assignments, const char *path);

/* The message of the first check that fails, or NULL. */
const char *checks_failure(const Checks *checks, Facts *facts);

/* Sets each path in `root`, and makes the dicts on its way; Megatron's `args` becomes a namespace. A path
 * that ends in `?` is left out if its value is null. */
void assignments_make(Facts *facts, const Assignments *assignments, Object *root);

/* Uses of expressions that several sections of a rules file share. */
#pragma once

#include "reshard/family/facts.h"

typedef struct {
    const Expr *condition;
    const char *message; /* for facts_format(), if the condition fails */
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

/* The "torch_dist" section of rules files: from the names in Megatron's distributed format to the model's,
 * and on to those in a view's files. docs/distributed.md describes it. */
#pragma once

#include "reshard/family/clauses.h"

typedef struct {
    Strings from;          /* patterns; several name tensors whose rows are joined */
    const char *to;        /* filled in from the first; NULL leaves the entry out */
    const char *without;   /* the pattern of an entry that must be absent, or NULL */
    const Expr *condition; /* NULL: always */
} Renaming;

typedef VECTOR(Renaming) Renamings;

typedef struct {
    Renamings stacks; /* outermost first, at most MAX_AXES; `from` ends in the `*` that is numbered */
    Renamings model;  /* of the unstacked entries */
    Renamings blanks; /* `to` holds None if the model has `from` */
    Renamings view;
} TorchDistNames;

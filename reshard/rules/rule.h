/* How the tensors that match some patterns are cut: an entry of "tensors", or what an architecture implies.
 */
#pragma once

#include "reshard/rules/facts.h"
#include "reshard/tensor/cut.h"

typedef struct {
    const char *place; /* file and line */
    Strings patterns;
    const Expr *condition;         /* NULL: always */
    const Expr *axis;              /* NULL: not cut */
    VECTOR(const Expr *) sections; /* relative sizes of fused parts, each cut on its own */
    const char *unit;              /* the fact that counts what may not be cut, or NULL */
    bool is_vocab;
    const Expr *vocab_axis;     /* NULL: the one that is cut */
    VECTOR(const Expr *) shape; /* of the whole tensor, where known; a bias has the first size only */
    Copies copies;
    bool is_users;   /* from the user's file */
    bool is_derived; /* from an architecture, so its shape is in terms of settings */
} Rule;

/* The rule with its expressions evaluated. `shape` is a piece's or the whole tensor's. The result belongs to
 * `facts`, and is shared by all tensors of that rule. */
Cut *rule_cut(const Rule *rule, Facts *facts, const char *tensor, const Shape *shape);

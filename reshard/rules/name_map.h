/* A name map says how the tensors of one naming hold those of another. It serves both directions; see
 * pass/rename.h. A family's main map leads to the canonical tensors, so no pair of families needs one.
 */
#pragma once

#include "reshard/rules/expr.h"

enum { MAX_FUSED = 4 };

typedef struct {
    const char *place;
    const char *name;      /* a pattern; NULL if what it holds is left out */
    Strings holds;         /* patterns of the tensors in its rows; none if it is no weight */
    const Expr *condition; /* NULL: always */
    const char *without;   /* the pattern of a tensor that must be absent, or NULL */

    const Expr *groups; /* in how many groups the held tensors' rows interleave; NULL: one */
    bool transposed;    /* it is stored as [in, out] */
    bool rotary_pairs;  /* the two rows that rotate together are adjacent, not half a head apart */
    bool is_stacked;    /* what it holds lies on a new first axis, and not in its rows */
    int64_t lead_rows;  /* that come before what it holds, and are written as zeros */

    /* It only renames: `holds` is what the other entries call a layer of multi-token prediction, which they
     * number on from the last layer, and `name` numbers from 0. */
    bool is_extra_layer;

    /* For writing. */
    bool read_only;     /* it is never written */
    bool is_copy;       /* it is written beside the tensor of another entry */
    const char *beside; /* such a copy is written for each tensor of this pattern; or NULL */
    bool is_blank;      /* it holds None, and is written last if the model has `holds` */
    const char *blank;  /* the pattern of an entry right after it that holds None, or NULL */
} NameRule;

typedef VECTOR(NameRule) NameMap;

/* Whether it has a first axis with an item for each expert. */
static inline bool name_stacks_experts(const NameRule *rule)
{
    return rule->name && rule->holds.count && strstr(rule->holds.items[0], "{expert}") &&
           !strstr(rule->name, "{expert");
}

/* The "convert" section of rules files: how a family's model relates to the neutral form, through which as=
 * passes. Each family has one map, used in both directions, and no pair of families has any.
 */
#pragma once

#include "reshard/family/clauses.h"

/* A fact that describes the model, whatever its family. */
typedef struct {
    const char *fact;
    const Expr *matters; /* whether the model's output depends on it; if not, it may be unknown or be lost */
} Trait;

/* A tensor of the neutral form. A name with {layer} stands for one in every layer. */
typedef struct {
    const char *name;
    const Expr *condition; /* NULL: always */
    const Expr *shape;
    bool is_vocab; /* a family may store more rows */
} PartRule;

enum { MAX_FUSED = 4 };

/* One of the family's tensors, in terms of parts. */
typedef struct {
    const char *place;
    const char *name;      /* a pattern */
    Strings holds;         /* patterns of the parts in its rows; none if it is no weight */
    const Expr *condition; /* NULL: always */
    const Expr *groups;    /* how often the parts take turns; NULL: once */
    const char *blank;     /* the pattern of an entry beside it that holds None, or NULL */
    bool transposed;       /* it is stored as [in, out] */
    bool rotary_pairs;     /* the two rows that rotate together are adjacent, not half a head apart */
    bool read_only;        /* a source may have it, but a view does not */
} NameRule;

typedef struct {
    VECTOR(Trait) traits;
    VECTOR(PartRule) parts;
    VECTOR(NameRule) names;
    Checks require;       /* of a source */
    Assignments unmapped; /* settings that no trait covers, each with whether a source uses it */
    Strings stale;        /* patterns of the source's files that a converted view leaves out */

    /* Of a family that as= can name. */
    const char *as;
    const Expr *suits; /* whether it is the one for this model, among those of that name; NULL: always */
    bool is_whole;     /* its files know no tensor parallelism */
    Strings dialects;  /* the first is the default */
    const char *tag;   /* the folder of its shards, or NULL */
    const char *tracker;
    Assignments document; /* what its shards hold beside the weights */
    ConfigRewrites files;
} Conversion;

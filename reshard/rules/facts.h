/* What is known about a checkpoint: its family's named expressions, evaluated over its files.
 *
 * The same definitions are evaluated once for the source and once for each view; only what is given differs.
 * So `mp` is the size at hand, and a rule may come out differently on the two sides.
 */
#pragma once

#include "reshard/base/pattern.h"
#include "reshard/rules/expr.h"
#include "reshard/tensor/logical.h"

/* A tensor of the model: one rank's piece, or all of it. */
typedef struct {
    const char *name;
    const Logical *tensor;
} NamedTensor;

/* A file beside the shards, or beside their folder, that an expression names. */
typedef struct {
    bool exists;
    Source *source;                /* NULL unless it was opened */
    struct stat access;            /* its owner, mode and times, if it was opened */
    Object *content;               /* parsed, if it is a kind that can be */
    const struct YamlFolder *yaml; /* if it is a folder of YAML files */
    const char *problem;           /* why it could not be read; reported only if its content is asked for */
    bool is_replaced; /* by config= or by the reader, so `content` is not what the file of that name holds */
} Neighbour;

/* Refuses with its problem, if it has one. Accepts NULL. */
static inline void neighbour_check(const Neighbour *file)
{
    if (file && file->problem)
        refuse("%s", file->problem);
}

/* What the functions of expressions look at. */
typedef struct {
    const Object *root;              /* key(): the first shard's contents */
    const char *shard;               /* shard(): that shard's file, or NULL */
    VECTOR(NamedTensor) tensors;     /* has(), count(), size(), dtype(), highest() */
    const Map *neighbours;           /* config(), file(): a Neighbour by relative path */
    const struct Supplied *supplied; /* config=, or NULL */
} Evidence;

/* The first tensor whose name matches, or NULL. */
const NamedTensor *evidence_find(const Evidence *evidence, const char *pattern);

/* Evaluates on demand and remembers, in its arena, so it belongs to one thread. */
typedef struct {
    Arena *arena;
    const Map *definitions; /* an Expr by name */
    const Evidence *evidence;
    Map known;
    Map cuts;               /* by the address of a rule */
    Map assumed;            /* the reason, by the name of each known fact that rests on an assumption */
    const char *assumption; /* the same for the fact being evaluated, or NULL */
    Object *layer; /* `$layer`, or NULL. Only the expression at hand sees it, and no fact's definition */
    int depth;
} Facts;

/* The facts that options and layouts give. Expressions may use them without a definition. */
bool fact_is_built_in(const char *name);

/* Settles a fact, over any definition of it. A NULL value leaves it as it is. */
void facts_give(Facts *facts, const char *name, Object *value);
void facts_give_count(Facts *facts, const char *name, int64_t count); /* 0 leaves it */

/* Each returns NULL for null. A NULL expression is null. */
Object *facts_get(Facts *facts, const char *name);
Object *facts_evaluate(Facts *facts, const Expr *expr);

/* The same with `$layer` as this number, unless it is negative. */
Object *facts_evaluate_in_layer(Facts *facts, const Expr *expr, int64_t layer);

/* Why the fact's value may be wrong, if it comes from assume() or absent(), however indirectly; else NULL. */
const char *facts_assumption(Facts *facts, const char *name);

/* The fact as a positive integer, or 0 if it is null; anything else is refused. */
int64_t facts_count(Facts *facts, const char *name);

/* `text`, with each {fact} replaced by its value. {fact:02} pads it to two digits, as in a file name. */
const char *facts_format(Facts *facts, const char *text);

/* Refuses a call that names no function or has the wrong arguments. Adds the file it reads to `neighbours`,
 * and the path that it reads to `keys`. */
void facts_check_call(Arena *arena, const Expr *call, const char *place, Strings *neighbours, Strings *keys);
Object *facts_call(Facts *facts, const Expr *call);

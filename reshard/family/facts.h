/* What is known about a checkpoint: its family's named expressions, evaluated over its files.
 *
 * The same definitions are evaluated once for the source and once for each view; only what is given differs.
 * So `mp` is the size at hand, and a rule may come out differently on the two sides.
 */
#pragma once

#include "reshard/family/expr.h"

/* One rank's piece of a model tensor. */
typedef struct {
    const char *name;
    const DType *dtype;
    Shape shape;
} Sighting;

/* A file beside the shards, or beside their folder, that an expression names. */
typedef struct {
    bool exists;
    Source *source;                /* NULL unless it was opened */
    struct stat access;            /* its owner, mode and times, if it was opened */
    Object *content;               /* parsed, if it is a kind that can be */
    const struct YamlFolder *yaml; /* if it is a folder of YAML files */
    const char *problem;           /* why it could not be read; told only if its content is asked for */
} Neighbour;

/* What the functions of expressions look at. */
typedef struct {
    const Object *document;   /* key() */
    const char *shard;        /* shard(): that document's file, or NULL */
    VECTOR(Sighting) tensors; /* has(), count(), size(), dtype(), highest() */
    const Map *neighbours;    /* config(), file(): a Neighbour by relative path */
} Evidence;

/* Evaluates on demand and remembers, in its arena, so it belongs to one thread. */
typedef struct {
    Arena *arena;
    const Map *definitions; /* an Expr by name */
    const Evidence *evidence;
    Map known;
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

/* The fact as a positive integer, or 0 if it is null; anything else is refused. */
int64_t facts_count(Facts *facts, const char *name);

/* `text`, with each {fact} replaced by its value. {fact:02} pads it to two digits, as in a file name. */
const char *facts_format(Facts *facts, const char *text);

/* Refuses a call that names no function or has the wrong arguments. Adds the file it reads to `neighbours`.
 */
void facts_check_call(Arena *arena, const Expr *call, const char *place, Strings *neighbours);
Object *facts_call(Facts *facts, const Expr *call);

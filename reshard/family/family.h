/* A family is everything ckptfs knows about one kind of checkpoint, read from a rules file and those that it
 * extends. docs/rules.md describes the files. In every list the family's own entries precede inherited ones.
 */
#pragma once

#include "reshard/family/conversion.h"
#include "reshard/family/torch_dist.h"

/* What the ranks hold of a tensor that is not cut. */
typedef enum {
    COPIES_EQUAL, /* the same values */
    COPIES_SUM,   /* terms of a sum */
    COPIES_OWN,   /* private state, never compared */
} Copies;

enum { MAX_SECTIONS = 8 };

typedef struct {
    const char *place; /* file and line */
    Strings patterns;
    const Expr *condition;         /* NULL: always */
    const Expr *axis;              /* NULL: not cut */
    VECTOR(const Expr *) sections; /* relative sizes of fused parts, each cut on its own */
    const char *unit;              /* the fact that counts what may not be cut, or NULL */
    bool is_vocab;
    Copies copies;
} Rule;

/* Patterns of the file beside each shard that holds its optimizer; `*` and {rank} are the shard's. */
typedef struct {
    const char *ranks; /* NULL if there is no such file */
    const char *alone; /* with one rank, if it is named otherwise then */
} TrainerState;

typedef struct {
    const char *name;
    Strings lineage;    /* the names of all it extends */
    const Expr *detect; /* not inherited; NULL if it is never detected */

    const char *layout; /* the code that knows its folder */
    Strings shards;     /* patterns of file names, with {rank} */
    Strings weights;    /* the keys under which a shard may hold the model */
    Strings hidden;     /* patterns of files that would be wrong in a view */
    Strings neighbours; /* the files that its expressions read */

    Strings parts;            /* patterns of further files of weights, with {rank} */
    Strings opaque_optimizer; /* patterns of optimizer files that can only be dropped */
    TrainerState trainer_state;

    Map facts;
    Checks require; /* of the source */
    Checks limits;  /* of a view */
    Checks notices; /* of a view; these only warn */
    VECTOR(Rule) rules;

    Strings same;                     /* paths on which the shards of one checkpoint agree */
    Strings private_state;            /* patterns of paths outside the model that differ by rank */
    Strings optimizer_keys;           /* top-level keys that optimizer=drop sets to None */
    VECTOR(Strings) optimizer_groups; /* patterns of the tensors in each, where its state does not tell */
    Strings untrained;                /* patterns of tensors that are in none */
    bool halves_first_group;          /* three groups are two, with each stage's first cut in the middle */
    Assignments rewrites;
    ConfigRewrites configs;

    /* For layouts whose stages and expert ranks renumber. */
    Strings layers;  /* patterns of tensors, with {layer} */
    Strings experts; /* likewise, with {expert} */
    Strings first_stage, last_stage;
    const char *tied_head; /* the last stage's name for its copy of `tied_to`; slashes part nested keys */
    const char *tied_to;
    Assignments stage_rewrites; /* made only if the stages change; null sets None */

    Strings quant_int8; /* four patterns, in the order of a layer's scales */
    Strings quant_rows;

    Conversion conversion;
    TorchDistNames torch_dist;
} Family;

/* The first rule that covers the tensor, or NULL. */
const Rule *family_rule(const Family *family, Facts *facts, const char *tensor);

/* The message of the first check that fails, or NULL. */
const char *checks_failure(const Checks *checks, Facts *facts);

/* One file a tensor-parallel rank, such as mp_rank_XX_model_states.pt. */
#pragma once

#include "reshard/layout/experts/experts.h"
#include "reshard/layout/ranks/companions.h"
#include "reshard/layout/zero/zero.h"
#include "reshard/optimizer/verdict.h"

/* A tensor outside the model that is not in the template, since it was saved apart from it. */
typedef struct {
    const Object *holder; /* the dict or list of the template that it goes in */
    Object *key;
    const Logical *replica; /* NULL if it is optimizer state */
    const Param *param;     /* whose state it is, under `state` */
    const Object *state;
} Loose;

/* What the writer of such files starts from. Any reader may give its checkpoint these. */
typedef struct RankTemplates {
    const ShardSet *set;    /* a template for each source rank, and the params that go in it */
    const Object **weights; /* the dict of weights in each */
    Match name;             /* of one file; the others differ in {rank} */
    bool adds_sizes;        /* whether DeepSpeed's mp_world_size and dp_world_size must be added */

    const StageState *optimizer;
    Companions *companions;
    const Experts *experts; /* if not NULL, these have the optimizer, and `optimizer` is NULL */
    VECTOR(Loose) loose;
    Verdict loose_verdict;
} RankTemplates;

/* Templates with DeepSpeed's file names. `weights` is the path of that dict; NULL means the root. */
RankTemplates *rank_templates_new(Arena *arena, const ShardSet *set, const char *weights);

extern const char DEEPSPEED_SHARDS[]; /* the pattern of those names */

/* Reads files that a family's patterns name, or that a descriptor lists. */
extern const Reader ranks_reader;
extern const Writer ranks_writer;

/* What a descriptor of DeepSpeed's inference engine lists. */
extern const Reader inference_reader;
extern const Writer inference_writer;

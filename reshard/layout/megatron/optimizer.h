/* Megatron-LM's optimizers. With expert parallelism a shard holds a list of two, one for the experts and one
 * for the rest. A plain optimizer keeps its state in the shard, a distributed one in distrib_optim.pt. */
#pragma once

#include "reshard/layout/megatron/megatron.h"
#include "reshard/optimizer/optimizer.h"

/* One of that list, which Megatron calls a ChainedOptimizer. */
typedef enum { CHAINED_DENSE, CHAINED_EXPERTS } Chained;

static inline int megatron_chain_length(const Grid *sizes)
{
    return sizes->ep > 1 ? 2 : 1;
}

/* Those of a model chunk's entries that one chained optimizer trains. */
Params megatron_trained(Arena *arena, const Family *family, const Grid *sizes, const Params *model_chunk,
                        Chained chained);

/* Sets the checkpoint's `optimizer`. State that cannot be cut is refused only by a view that needs that. */
void megatron_optimizer_read(Checkpoint *checkpoint);

typedef struct OptimizerPlan OptimizerPlan;

/* For the shards of one stage and expert rank, which hold `model_chunks`. NULL if they get no state. */
const OptimizerPlan *megatron_optimizer_plan(Plan *plan, const Stages *stages, Grid place,
                                             const Params *model_chunks);

/* For a view that serves the params' state by name: refuses unless it is complete and can be cut. */
void megatron_optimizer_check(Plan *plan);

/* Sets the optimizer in the builder's copy of the template. Accepts NULL. */
void megatron_optimizer_put(Builder *builder, const OptimizerPlan *plan);

/* ---- groups.c: a job has one group of matrices, and one of vectors with no weight decay ---- */

typedef struct {
    bool is_for_experts;
    bool vectors_first;
    bool lacks_vectors; /* then the experts' optimizer leaves that group out */
} Arrangement;

/* One optimizer of the set's first shard, or NULL. */
const Object *megatron_chained(const ShardSet *set, Chained chained);

/* torch's dict, which a job in half precision wraps. */
Object *megatron_inner(const Object *optimizer);

/* The list of an optimizer's groups, or NULL if it is of an unknown form. */
Object *megatron_groups(const Object *optimizer);

/* Whether it is the one with no weight decay. A job may put its embeddings there too. */
bool megatron_group_is_of_vectors(const Object *group);

/* Whether the job that saved it lists groups as their first members appear on each stage. */
bool megatron_groups_follow_model(const Object *optimizer);

/* Edits an optimizer in place. One with more groups than those two keeps its order. */
void megatron_groups_arrange(Arena *arena, Object *optimizer, Arrangement arrangement);

/* ---- distributed_optimizer.c ---- */

/* Rounds an offset within a bucket up to where a distributed optimizer may start a parameter. */
static inline int64_t megatron_align(int64_t offset)
{
    enum { ALIGNMENT = 64 };
    return (offset + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

typedef struct DistribOptim DistribOptim;

/* Opens every distrib_optim.pt. */
DistribOptim *megatron_distributed_open(Checkpoint *checkpoint);

/* Finds each parameter's state in them, and refuses unless its place is certain. */
void megatron_distributed_join(Checkpoint *checkpoint, DistribOptim *distributed);

/* Adds the files of one stage and expert rank: made from `model_chunks`, or the source's own if that is
 * NULL. */
void megatron_distributed_add_files(Plan *plan, const DistribOptim *distributed, Grid place,
                                    const Params *model_chunks);

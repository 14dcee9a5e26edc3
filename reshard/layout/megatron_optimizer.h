/* Megatron-LM's optimizers. With expert parallelism a shard holds a list of two, one for the experts and one
 * for the rest. A plain optimizer keeps its state in the shard, a distributed one in distrib_optim.pt. */
#pragma once

#include "reshard/layout/megatron.h"
#include "reshard/optimizer/optimizer.h"

typedef enum { PART_DENSE, PART_EXPERTS } Part;

static inline int megatron_parts(const Grid *sizes)
{
    return sizes->ep > 1 ? 2 : 1;
}

/* Those of a chunk's entries that one part of the optimizer trains. */
Params megatron_trained(Arena *arena, const Family *family, const Grid *sizes, const Params *chunk,
                        Part part);

/* Sets the checkpoint's `optimizer`. State that cannot be cut is refused only by a view that needs that. */
void megatron_optimizer_read(Checkpoint *checkpoint);

typedef struct OptimizerPlan OptimizerPlan;

/* For the shards of one stage and expert rank, whose `rounds` hold these entries. NULL if they get no state.
 */
const OptimizerPlan *megatron_optimizer_plan(Plan *plan, const Stages *stages, Grid place,
                                             const Params *rounds);

/* Sets the optimizer in the writer's document. Accepts NULL. */
void megatron_optimizer_put(Writer *writer, const OptimizerPlan *plan);

/* ---- megatron_groups.c: a job has one group of matrices, and one of vectors with no weight decay ---- */

typedef struct {
    bool is_for_experts;
    bool vectors_first;
    bool lacks_vectors; /* then the experts' optimizer leaves that group out */
} Arrangement;

/* The list of an optimizer's groups, or NULL if it is of an unknown form. */
Object *megatron_groups(const Object *optimizer);

/* Whether it is the one with no weight decay. A job may put its embeddings there too. */
bool megatron_group_is_of_vectors(const Object *group);

/* Whether the job that saved it lists groups as their first members appear on each stage. */
bool megatron_groups_follow_model(const Object *optimizer);

/* Edits an optimizer in place. One with more groups than those two keeps its order. */
void megatron_groups_arrange(Arena *arena, Object *optimizer, Arrangement arrangement);

/* ---- megatron_distributed.c ---- */

typedef struct Distributed Distributed;

/* Opens every distrib_optim.pt. */
Distributed *megatron_distributed_open(Checkpoint *checkpoint);

/* Finds each parameter's state in them, and refuses unless its place is certain. */
void megatron_distributed_lift(const Checkpoint *checkpoint, Distributed *distributed);

/* Adds the files of one stage and expert rank: made from `rounds`, or the source's own if that is NULL. */
void megatron_distributed_place(Plan *plan, const Distributed *distributed, Grid place, const Params *rounds);

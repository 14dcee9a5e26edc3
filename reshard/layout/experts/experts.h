/* DeepSpeed's MoE layers. Each expert has a file of its own, which is the same at any size:
 *
 *     layer_L_expert_E_mp_rank_00_model_states.pt
 *
 * Only the optimizer depends on `ep`. An expert rank holds consecutive experts of each layer, and numbers
 * them from 0. Its state is in the ZeRO files of its data-parallel ranks or, without ZeRO, in
 * expp_rank_R_mp_rank_00_optim_states.pt.
 */
#pragma once

#include "reshard/layout/zero/zero.h"

typedef struct Experts Experts;

/* Adds the experts of the model files `set` to the model. NULL if they have none, or the family's rules
 * describe their files. Call it between checkpoint_identify() and _join(). */
Experts *experts_open(Checkpoint *checkpoint, const ShardSet *set);

/* In place of zero_read(). Sets the model's `ep`. */
void experts_read_optimizer(Checkpoint *checkpoint, Experts *experts);

/* In place of zero_plan(): adds the files of the experts and the optimizer. The result is for zero_put(). */
const StagePlan *experts_add_files(Plan *plan, const Experts *experts);

/* ---- Within the layout ---- */

typedef struct {
    VECTOR(const ShardSet *) files; /* by the expert's number */
    size_t position;                /* how many entries of the model file precede the experts in the model */
} ExpertLayer;

struct Experts {
    const ShardSet *set;
    VECTOR(ExpertLayer) layers;
    VECTOR(const StageState *) optimizers; /* by expert rank */
};

const char *experts_optimizer_name(Arena *arena, int rank);

/* The first layer whose experts `ep` does not divide, or NULL. */
const ExpertLayer *experts_indivisible(const Experts *experts, int ep);

/* The parameters of one of `ep` ranks, in its order and under its names. */
NamedParams experts_params(Arena *arena, const Experts *experts, int rank, int ep);

/* The data-parallel ranks that hold that rank's experts. */
Team experts_team(const Experts *experts, int rank, int ep, int dp);

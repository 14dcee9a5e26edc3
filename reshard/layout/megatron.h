/* Megatron-LM's "torch" format: one mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt for each tensor-parallel rank,
 * pipeline stage and expert rank. Layers are numbered from 0 in each chunk, and experts on each expert rank.
 *
 * A checkpoint has one ShardSet for each stage and expert rank, the expert rank varying fastest.
 */
#pragma once

#include "reshard/model/stages.h"
#include "reshard/view/plan.h"

extern const Layout megatron_layout;

/* Adds a plan's virtual files, below `prefix` ("" or a folder such as "release"). The checkpoint may be of
 * another layout if its sizes are all 1: it needs a model, a family, and one set of documents to copy. */
void megatron_place(Plan *plan, const char *prefix);

/* ---- Within the layout ---- */

typedef struct MegatronOptimizer MegatronOptimizer;

/* A checkpoint's state. */
typedef struct {
    int numbers; /* in the name of a rank's folder */
    Stages stages;
    Params *chunks;               /* what each holds of the model, in the job's order; see megatron_chunk() */
    MegatronOptimizer *optimizer; /* NULL if it has none, or none is wanted */
} Megatron;

/* "mp_rank_01_002" */
const char *megatron_folder(Arena *arena, const Grid *sizes, const Grid *place);

/* "mp=1,pp=2" */
const char *megatron_place_text(Arena *arena, const Grid *sizes, const Grid *place);

/* The key of a shard that holds one round's weights: "model", or "model0", "model1" and so on. */
const char *megatron_weights_key(Arena *arena, int round, int vpp);

/* Makes one model of the sets' weights, and identifies the checkpoint. */
void megatron_gather(Checkpoint *checkpoint);

/* The number that the first matching pattern captures as `field`, or -1. */
int megatron_number(const Strings *patterns, const char *field, const char *name);

/* The highest such number in the model, plus one. */
int megatron_count(const Model *model, const Strings *patterns, const char *field);

/* A copy of `param` whose name and key have these amounts added to the numbers of its layer and expert. */
Param megatron_renumber(Arena *arena, const Family *family, const Param *param, int layers, int experts);

/* The name in a model of the family's tied head. */
const char *megatron_head_name(Arena *arena, const Family *family);

/* Whether a job makes `param` after the tied head of this name. */
bool megatron_follows_head(const Param *param, const char *head, const Param *embedding);

/* Refuses a tensor that the family puts on no stage. */
void megatron_check_staged(const Family *family, const Param *param);

/* The view's stages. Refuses those that no job can load, and adds the rewrites that describe them. */
Stages megatron_stages(Plan *plan, const Stages *source);

/* NULL for a checkpoint that was not read from these files. */
static inline const Megatron *megatron_state(const Checkpoint *checkpoint)
{
    return checkpoint->layout == &megatron_layout ? checkpoint->state : NULL;
}

static inline const Params *megatron_chunk(const Checkpoint *checkpoint, int stage, int round,
                                           int expert_rank)
{
    const Megatron *state = checkpoint->state;
    return &state->chunks[stages_chunk(&state->stages, stage, round) * checkpoint->sizes.ep + expert_rank];
}

/* The index of the source's set that a place in the view is modelled on. */
static inline int megatron_nearest_set(const Plan *plan, const Grid *place)
{
    const Grid *source = &plan->checkpoint->sizes;
    return source_rank(place->pp, plan->sizes.pp, source->pp) * source->ep +
           source_rank(place->ep, plan->sizes.ep, source->ep);
}

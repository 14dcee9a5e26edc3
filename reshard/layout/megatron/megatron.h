/* Megatron-LM's "torch" format: one mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt for each tensor-parallel rank,
 * pipeline stage and expert rank. Layers are numbered from 0 in each model chunk, and experts on each expert
 * rank.
 *
 * A checkpoint has one ShardSet for each stage and expert rank, the expert rank varying fastest.
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/optimizer/resumer.h"
#include "reshard/plan/numbering.h"
#include "reshard/plan/plan.h"
#include "reshard/plan/stages.h"

extern const Reader megatron_reader;

/* The checkpoint may be from another reader if its sizes are all 1: it needs a model, a family, and one set
 * of templates to copy. */
extern const Writer megatron_writer;

/* ---- Within the layout ---- */

extern const Resumer megatron_resumer;

typedef struct MegatronOptimizer MegatronOptimizer;

/* A checkpoint's state. */
typedef struct {
    int numbers; /* in the name of a rank's folder */
    Stages stages;
    Params **model_chunks;        /* [set][virtual stage]: its params, in the job's order */
    MegatronOptimizer *optimizer; /* NULL if it has none, or none is wanted */
} Megatron;

/* "mp_rank_01_002" */
const char *megatron_folder(Arena *arena, const Grid *sizes, const Grid *place);

/* Adds a file like `file` to the folder of each tensor-parallel rank at its `place`. Its `path` is the name
 * in that folder. */
void megatron_add_to_ranks(Plan *plan, VirtualFile file);

/* The key of a shard that holds one model chunk's weights: "model", or "model0", "model1" and so on. */
const char *megatron_weights_key(Arena *arena, int virtual_stage, int vpp);

/* Makes one model of the sets' weights, and identifies the checkpoint. */
void megatron_merge(Checkpoint *checkpoint);

/* The view's stages. Refuses those that no job can load, and adds the rewrites that describe them. */
Stages megatron_stages(Plan *plan);

/* NULL for a model that was not read from these files. */
static inline Megatron *megatron_state(const Model *model)
{
    return model->templates.own;
}

/* The index of the source's set that a place in the view is modelled on. */
static inline int megatron_nearest_set(const Plan *plan, const Grid *place)
{
    const Grid *source = &plan->model->sizes;
    return source_rank(place->pp, plan->sizes.pp, source->pp) * source->ep +
           source_rank(place->ep, plan->sizes.ep, source->ep);
}

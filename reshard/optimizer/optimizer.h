/* Optimizer state follows its parameter. Reading joins each stage's state, and puts it on the model's params;
 * writing cuts it again for whichever stage holds the parameter in a view.
 *
 *     read     optimizer_read()     once a source stage, after checkpoint_join()
 *     plan     optimizer_plan()     once a stage of the view
 *     build    optimizer_object()   once a file
 *
 * An expert-parallel rank counts as a stage that holds its own experts and a copy of all else.
 *
 * Each accepts the NULL that the one before returns where there is no state, or none is wanted. Which files
 * hold the state is a layout's business.
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/builder.h"
#include "reshard/tensor/flat.h"

/* A tensor of the model, under the name that one stage's optimizer knows it by (as in `param_shapes`). */
typedef struct {
    const Param *param;
    const char *name;
} NamedParam;

/* In the order of the stage's model.parameters(). Buffers, frozen tensors, tied aliases and entries that are
 * no tensors may be among them. A tensor that several stages hold has the state of the first that was read.
 */
typedef VECTOR(NamedParam) NamedParams;

/* The set's params, under the names that its `param_shapes` spells, or else their own. */
NamedParams named_params(Arena *arena, const ShardSet *set);

/* Enters each string of a model file's `buffer_names` under its text. */
void buffer_names_add(Arena *arena, Map *names, const Object *root);

/* What one rank's model file has under `optimizer`, or NULL. */
static inline Object *optimizer_in(const ShardSet *set, int rank)
{
    return object_get(set->shards[rank].graph.root, "optimizer");
}

typedef struct StageState StageState;

typedef struct {
    const ShardSet *set; /* the stage's files that hold its `optimizer` or, under ZeRO, describe it */
    NamedParams params;
    const ShardSet *model_files; /* those with its scheduler and `buffer_names`; if NULL, `set` */

    /* Only under ZeRO. */
    ShardSet **partitions; /* one set a data-parallel rank */
    Team experts;          /* the ranks that hold the stage's experts; zeroed if it has none */
    NamedParams *(*list_params)(Arena *arena, const Model *model, StageState *stage); /* as match_params() */
} OptimizerSource;

typedef struct {
    int64_t size;
    bool in_elements; /* flat groups record only those; else it counts parameters */
} OptimizerSize;

/* How much the set's optimizer trains, for finding out which layers are its stage's. Not for ZeRO. */
OptimizerSize optimizer_size(Arena *arena, const ShardSet *set);

/* Sets the checkpoint's `optimizer` if the stage has one. State that cannot be matched or cut is refused only
 * by a view that needs that. */
const StageState *optimizer_read(Checkpoint *checkpoint, const OptimizerSource *source);

/* The options of the group that trains `param` on any stage of this one's optimizer, or NULL. */
const Object *optimizer_group_of(const StageState *stage, const Param *param);

/* Refuses if the state of this stage's optimizer cannot be cut, or differs between stages. */
void optimizer_check_state(Plan *plan, const StageState *stage);

typedef struct {
    const StageState *origin; /* the source stage that gives the loss scale, wrapper and spelling */
    NamedParams params;       /* from any source stages; must last as long as the plan */
    bool keeps_empty_groups;  /* as torch's optimizers do; DeepSpeed's engine removes them */
    Team experts;             /* as in OptimizerSource */
} OptimizerTarget;

typedef struct StagePlan StagePlan;

/* Takes time in proportion to the params. */
const StagePlan *optimizer_plan(Plan *plan, const OptimizerTarget *target);

/* One tensor-parallel rank's optimizer. None under ZeRO, whose state is in other files. */
Object *optimizer_object(Arena *arena, const StagePlan *stage, int rank);

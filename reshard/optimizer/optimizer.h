/* Optimizer state follows its parameter. Reading lifts each stage's state to whole tensors, parameter by
 * parameter; writing deals them out again to whichever stage holds the parameter in a view.
 *
 *     read     optimizer_read()   once a source stage, after checkpoint_lift()
 *     place    optimizer_plan()   once a stage of the view; adds its ZeRO files
 *     build    optimizer_put()    once a model file, before writer_finish()
 *
 * Each accepts the NULL that the one before returns where there is no state, or none is wanted.
 */
#pragma once

#include "reshard/view/writer.h"

/* A tensor of the model, under the name that one stage's optimizer knows it by (as in `param_shapes`). */
typedef struct {
    const Param *param;
    const char *name;
} Holding;

/* In the order of the stage's model.parameters(). Buffers, frozen tensors, tied aliases and entries that are
 * no tensors may be among them. A tensor that several stages hold has the state of the first that was read.
 */
typedef VECTOR(Holding) Holdings;

/* The set's params under their own names. */
Holdings holdings_of(Arena *arena, const ShardSet *set);

typedef struct {
    const ShardSet *set; /* the stage's files that hold the optimizer or, under ZeRO, describe it */
    const char *path;    /* of the optimizer in them, as for object_path(); under a family's optimizer key */
    Holdings holdings;
    int stage; /* its ZeRO files are those of mp_rank stage * mp + rank */
} OptimizerSource;

typedef struct {
    int64_t size;
    bool in_elements; /* flat groups tell only those; else it counts parameters */
} OptimizerSize;

/* How much a pickled optimizer trains, for finding out which layers are its stage's. Not for ZeRO. */
OptimizerSize optimizer_size(Arena *arena, Object *optimizer, const char *file);

/* A stage's `param_shapes` as a list of dicts, for the same purpose; NULL if it has none. */
const Object *optimizer_param_shapes(Checkpoint *checkpoint, const ShardSet *set, int stage);

typedef struct StageState StageState;

/* Claims the folder's ZeRO files, and sets the checkpoint's `optimizer` and, under ZeRO, its `dp`. Refuses
 * missing or damaged files now; state that cannot be matched or cut only when a view needs that. Optimizers
 * at different paths are separate ones. */
const StageState *optimizer_read(Checkpoint *checkpoint, const OptimizerSource *source);

/* The options of the group that trains `param` on any stage of this one's optimizer, or NULL. */
const Object *optimizer_group_of(const StageState *stage, const Param *param);

/* Every term of a sum has the same gradient, so the moments of a summed parameter are equal copies. */
static inline Cut moment_cut(const Cut *of_param)
{
    Cut cut = *of_param;
    if (cut.copies == COPIES_SUM)
        cut.copies = COPIES_EQUAL;
    return cut;
}

typedef struct {
    const StageState *like; /* the source stage that gives all but the state: loss scale, wrapper, spelling */
    Holdings holdings;      /* from any source stages; must last as long as the plan */
    int stage;
    bool keeps_empty_groups; /* as torch's optimizers do; DeepSpeed's engine removes them */
} OptimizerTarget;

typedef struct StagePlan StagePlan;

/* Takes time in proportion to the holdings, plus one plan_add() a ZeRO file. */
const StagePlan *optimizer_plan(Plan *plan, const OptimizerTarget *target);

/* Sets the optimizer at its path in the writer's document, or under ZeRO `param_shapes` and the frozen
 * parameters; `dp_world_size`; and what the scheduler keeps for each group. */
void optimizer_put(Writer *writer, const StagePlan *stage);

/* One tensor-parallel rank's optimizer, for a caller that places it itself. Not for ZeRO. */
Object *optimizer_object(Arena *arena, const StagePlan *stage, int rank);

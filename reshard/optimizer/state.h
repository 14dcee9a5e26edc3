/* Optimizer state once it is lifted, and a view's plan for it. Private to this folder. */
#pragma once

#include "reshard/optimizer/optimizer.h"
#include "reshard/optimizer/saved.h"

/* How many groups an optimizer has whose first was halved. */
enum { HALVED_GROUPS = 3 };

/* One tensor that is shaped like its parameter. */
typedef struct {
    Object *key;            /* "exp_avg" and the like; NULL for the master weights */
    const Object *stored;   /* what rank 0 pickled, if that was this tensor alone */
    const Logical **pieces; /* each source rank's */
    const Logical *whole;
} Slot;

/* A group as all stages have it. */
typedef struct SharedGroup {
    const StageState *stage;                      /* its example: the first with members in it, if any has */
    size_t index;                                 /* among that stage's groups */
    VECTOR(const struct SharedGroup *) followers; /* those that some stage lists right after it */
} SharedGroup;

/* All that an optimizer keeps about one parameter. */
typedef struct {
    const Param *param;
    const char *name;
    const char *label;   /* in its group's `param_names`, or NULL */
    const Object *entry; /* a state dict that has its step count; NULL before its first update */
    VECTOR(Slot) slots;
    const SharedGroup *group;
} Trained;

typedef struct {
    const Object *options;
    VECTOR(Trained) members;   /* in the optimizer's own order, before any shuffle */
    const SharedGroup *shared; /* in a view's stage whose groups are made anew; else NULL */
} Group;

typedef VECTOR(Group) Groups;

/* One optimizer, over all stages. */
typedef struct {
    VECTOR(SharedGroup *) groups;
    size_t twins; /* how many of those have the options of another */
    const StageState *first;
    const StageState *sparsest; /* the one with the fewest groups */
    Map trained;                /* by the address of the param, or of the one it is tied to */
    Map frozen;                 /* likewise */
    const char *problem;        /* why its parameters cannot change stages, or NULL */
} Optimizer;

/* How ZeRO laid out a stage's flat buffers. */
typedef struct {
    bool round_robin;
    int alignment;          /* of a partition, in elements */
    int64_t sub_group_size; /* ZeRO-3 */
} ZeroFormat;

struct StageState {
    OptimizerSource source;
    Optimizer *optimizer;
    int mp, dp;
    ShardSet **zero; /* one set a data-parallel rank; NULL without ZeRO */
    Saved *saved;    /* [dp][mp] */
    ZeroFormat format;
    Groups groups;
    bool is_shapeless;   /* it has no tensor to cut */
    const char *problem; /* why it cannot be cut, or NULL */
};

struct StagePlan {
    const Plan *plan;
    const StageState *like;
    bool is_unchanged; /* the source's state serves as it is, and `groups` is empty */
    Groups groups;
    Holdings frozen;
};

/* A checkpoint's. */
typedef struct Optimizers {
    Map by_path;
    const char *zero_prefix; /* "bf16_" or ""; NULL if there are no ZeRO files */
    const char *zero_suffix;
    int zero_dp;
    Map zero_stages; /* the sets that are open, by stage */
} Optimizers;

static inline const Param *param_owner(const Param *param)
{
    return param->tied ? param->tied : param;
}

static inline Cut slot_cut(const Slot *slot, const Cut *of_param)
{
    return slot->key ? moment_cut(of_param) : *of_param;
}

static inline const Group *shared_example(const SharedGroup *shared)
{
    return &shared->stage->groups.items[shared->index];
}

static inline const Saved *saved_at(const StageState *stage, int dp, int rank)
{
    return &stage->saved[dp * stage->mp + rank];
}

static inline Packing packing_of(const StageState *stage)
{
    return stage->saved->wrapper->packing;
}

/* ---- match.c, zero_names.c: each returns the parameters of every unit, in the order they are stored ---- */

Holdings *match_units(const Checkpoint *checkpoint, const StageState *stage);
Holdings *zero_name_units(const Checkpoint *checkpoint, StageState *stage);

/* Pointers into the holdings, by name. */
Map holdings_by_name(Arena *arena, const Holdings *holdings);

/* For each place in a buffer of `count` parameters shuffled by round_robin_gradients, the one that is there.
 */
size_t *round_robin_order(Arena *arena, size_t count, int dp);

/* ---- lift_state.c ---- */

/* Fills in the stage's `saved`, `format` and `groups`. */
void stage_lift(const Checkpoint *checkpoint, StageState *stage);

const Slot *trained_slot(const Trained *trained, const Object *key); /* NULL if it has none */

/* ---- across_stages.c ---- */

/* Enters a lifted stage's groups and parameters in its Optimizer. */
void stage_enter(Arena *arena, const StageState *stage);

/* Why a job's stage may not have just these of the optimizer's groups in this order, or NULL. */
const char *grouping_problem(Arena *arena, const Optimizer *optimizer, const Groups *groups, bool is_halved);

/* ---- schedule.c ---- */

/* Makes the scheduler in a view's model file fit the stage's groups. */
void schedule_regroup(Arena *arena, const StagePlan *stage, Object *root);

/* ---- compose.c ---- */

/* The parameters of one index of a view's optimizer, in the order they are stored. */
typedef struct {
    size_t group;
    VECTOR(const Trained *) members;
    int64_t elements; /* of all their pieces, on one tensor-parallel rank */
} Bundle;

typedef VECTOR(Bundle) Bundles;

Bundles stage_bundles(Arena *arena, const StagePlan *stage, int rank);

/* Enters the state of the rank at `place` in `copies`, so that object_clone() puts it for that of `like`. */
void stage_compose(Arena *arena, const StagePlan *stage, const Bundles *bundles, Grid place,
                   const Saved *like, Map *copies);

/* The shape of a rank's piece in the view. */
Shape piece_shape(const Plan *plan, const Param *param, int rank);

/* ---- zero_write.c ---- */

void zero_place(Plan *plan, const StagePlan *stage, int index);

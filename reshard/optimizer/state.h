/* An optimizer's groups once they are read, and a view's plan for them. For this folder, and for ZeRO's
 * files. */
#pragma once

#include <errno.h>

#include "reshard/optimizer/optimizer.h"
#include "reshard/optimizer/saved.h"
#include "reshard/optimizer/verdict.h"

/* How many groups an optimizer has whose first was halved. */
enum { HALVED_GROUPS = 3 };

/* The code of a refusal whose cause is that the files come from different saves. */
enum { MIXED_SAVES = EXDEV };

/* A group as all stages have it. */
typedef struct SharedGroup {
    const StageState *stage;                      /* its example: the first with members in it, if any has */
    size_t index;                                 /* among that stage's groups */
    VECTOR(const struct SharedGroup *) followers; /* those that some stage lists right after it */
} SharedGroup;

/* A member of a group. Its tensors are its param's `state`. */
typedef struct {
    const Param *param;
    const char *name;
    const char *label;   /* in its group's `param_names`, or NULL */
    const Object *entry; /* a state dict that has its step count; NULL before its first update */
    const SharedGroup *group;
    bool is_copy; /* an earlier stage holds the param too, and gave it its state */
} Trained;

typedef struct {
    const Object *options;
    VECTOR(Trained) members;   /* in the optimizer's own order, before any shuffle */
    const SharedGroup *shared; /* in a view's stage whose groups are made anew; else NULL */
} Group;

typedef VECTOR(Group) Groups;

/* A checkpoint's optimizer, over all stages. */
typedef struct Optimizer {
    VECTOR(SharedGroup *) groups;
    size_t twins; /* how many of those have the options of another */
    const StageState *first;
    const StageState *sparsest; /* the one with the fewest groups */
    Map trained;                /* by the address of the param, or of the one it is tied to */
    Map frozen;                 /* likewise */
    const char *problem;        /* why its parameters cannot change stages, or NULL */
    const char *conflict;       /* why one stage's state cannot stand for another's, or NULL */
    Verdict verdict;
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

    Saved *saved; /* [dp][mp] */
    ZeroFormat format;
    Groups groups;
    bool is_shapeless;   /* it has no tensor to cut */
    const char *problem; /* why it cannot be cut, or NULL */
};

struct StagePlan {
    const Plan *plan;
    const StageState *origin;
    bool is_unchanged; /* the source's state serves as it is, and `groups` is empty */
    Groups groups;
    NamedParams frozen;
    Team experts;
};

static inline const Group *shared_example(const SharedGroup *shared)
{
    return &shared->stage->groups.items[shared->index];
}

static inline const Saved *saved_at(const StageState *stage, int dp, int rank)
{
    return &stage->saved[dp * stage->mp + rank];
}

static inline const Object *model_file_of(const StageState *stage)
{
    return (stage->source.model_files ? stage->source.model_files : stage->source.set)->shards[0].graph.root;
}

static inline Packing packing_of(const StageState *stage)
{
    return stage->saved->wrapper->packing;
}

/* ---- expert_groups.c ---- */

bool group_is_of_experts(const Object *options);

/* The most elements that the job puts in such a group. */
int64_t expert_group_limit(Facts *facts);

/* Which of `dp` ranks divide the buffers of the group with these options. */
Team group_team(const Object *options, Team experts, int dp);
/* The same for one index of a source stage. */
Team index_team(const StageState *stage, size_t index);

/* The expert-parallel size that the groups of the set's optimizer record; 0 if none does. Refuses several. */
int expert_groups_ep(Arena *arena, const ShardSet *set, bool is_zero);

/* Whether the group at `index` holds only the experts that the one before it had no room for. */
bool expert_group_continues(Plan *plan, const Optimizer *optimizer, size_t index);

/* The groups as a job of the plan's `ep` has them: those of experts renamed, and divided where too large. */
Groups expert_groups_divide(Plan *plan, const Groups *groups);

/* ---- match.c ---- */

/* The parameters of every index, in the order they are stored. */
NamedParams *match_params(Arena *arena, const Model *model, StageState *stage);
/* ---- read_state.c ---- */

/* Pointers into the params, by name. */
Map params_by_name(Arena *arena, const NamedParams *params);

/* ---- join_state.c ---- */

/* For each place in a buffer that round_robin_gradients has shuffled, the number of the parameter there. */
size_t *round_robin_order(Arena *arena, size_t count, int dp);

/* Fills in the stage's `saved`, `format` and `groups`, and gives its params their state. */
void stage_join(Arena *arena, const Model *model, StageState *stage);

/* ---- across_stages.c ---- */

/* Whether two groups differ in nothing but their members. */
bool group_options_equal(const Object *a, const Object *b, bool compares_steps);

/* Enters a joined stage's groups and parameters in its Optimizer. */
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
    Team team;
} IndexPlan;

typedef VECTOR(IndexPlan) IndexPlans;

IndexPlans stage_indices(Arena *arena, const StagePlan *stage, int rank);

/* Makes object_clone() with `copies` replace the state of `origin` with that of the rank at `place`. */
void stage_compose(Arena *arena, const StagePlan *stage, const IndexPlans *index_plans, Grid place,
                   const Saved *origin, Map *copies);

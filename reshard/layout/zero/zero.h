/* The optimizer of DeepSpeed's engine. It lies in the model files or, under ZeRO, in files of its own:
 * [bf16_]zero_pp_rank_D_mp_rank_MM_optim_states.pt, which the model files describe.
 */
#pragma once

#include "reshard/optimizer/optimizer.h"

/* As optimizer_read(), wherever the state is. `stage` numbers the ZeRO files: stage * mp + rank. Claims them,
 * refuses missing or damaged ones, and sets the model's `dp`. */
const StageState *zero_read(Checkpoint *checkpoint, const ShardSet *set, NamedParams params, int stage);
/* As optimizer_plan(), and adds the ZeRO files of the stage with this index; if it has experts, those of the
 * ranks that hold them. */
const StagePlan *zero_plan(Plan *plan, const OptimizerTarget *target, int index);
/* Sets a model file's `optimizer` or, under ZeRO, its `param_shapes` and frozen parameters; `dp_world_size`;
 * and what the scheduler keeps for each group. Accepts NULL. */
void zero_put(Builder *builder, const StagePlan *stage);

/* A stage's `param_shapes` as a list of dicts, for finding out which layers it held; NULL if it has none. */
const Object *zero_stage_shapes(Checkpoint *checkpoint, const ShardSet *set, int stage);

/* ---- Within the layout, and for ZeRO 3 and experts ---- */

enum { MAX_ZERO_FILES = 1 << 18 };

/* A folder's ZeRO files. */
typedef struct ZeroFiles {
    const char *example; /* the name of one; NULL if there is none */
    int dp;
    Map stages; /* the sets that are open, by stage */
} ZeroFiles;

/* Claims the folder's ZeRO files, opening none. Returns the data-parallel size that their names imply. */
int zero_find(Checkpoint *checkpoint);

/* Whether the checkpoint that has these model files was saved with ZeRO. Claims as zero_find() does. */
bool zero_is_used(Checkpoint *checkpoint, const ShardSet *model);

/* The size of MiCS's groups, each of which holds all partitions, by this model file; 0 without MiCS. */
int64_t zero_mics_size(const Object *root);

/* Opens a stage's ZeRO files, one set a data-parallel rank, and checks them against its `model` files. */
ShardSet **zero_open(Checkpoint *checkpoint, const ShardSet *model, int stage, bool for_weights);

/* If the stage's files are open, adds a doubt where two ranks' hold the same weights. */
void zero_doubt_copies(Checkpoint *checkpoint, const OptimizerSource *source, int stage);

/* Spelled like `example`. */
const char *zero_file_name(Arena *arena, const char *example, int dp, int rank);

/* `param_shapes`, as a list of dicts; NULL if there is none. Older versions have it in the ZeRO files. */
const Object *zero_param_shapes(Arena *arena, const Shard *model, const Shard *zero);

/* Refuses unless the member of such a dict is a name and a shape. */
const char *zero_named_shape(const Member *member, const char *file, Shape *shape);

/* An OptimizerSource's `list_params`. */
NamedParams *zero_list_params(Arena *arena, const Model *model, StageState *stage);

/* zero_put() for a model file of one data-parallel rank, as ZeRO 3 has. */
void zero_describe(Builder *builder, const StagePlan *stage, int dp);

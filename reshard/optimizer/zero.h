/* DeepSpeed's [bf16_]zero_pp_rank_D_mp_rank_MM_optim_states.pt, and what the model files say about them. */
#pragma once

#include "reshard/optimizer/optimizer.h"

enum { MAX_ZERO_FILES = 1 << 18 };

/* Claims the folder's ZeRO files, opening none, and returns for how many data-parallel ranks there are any.
 */
int zero_find(Checkpoint *checkpoint);

/* A stage's files, one set a data-parallel rank. `model` is its model files, which they are checked against.
 */
ShardSet **zero_open(Checkpoint *checkpoint, const ShardSet *model, int stage, bool for_weights);

/* In the source's spelling. */
const char *zero_file_name(Arena *arena, const Checkpoint *checkpoint, int dp, int rank);

/* `param_shapes`, as a list of dicts; NULL if there is none. Older versions have it in the ZeRO files. */
const Object *zero_param_shapes(Arena *arena, const Shard *model, const Shard *zero);

/* Refuses unless the member of such a dict is a name and a shape. */
const char *zero_named_shape(const Member *member, const char *file, Shape *shape);

/* optimizer_put() for a model file of one data-parallel rank, as ZeRO 3 has. */
void zero_describe(Writer *writer, const StagePlan *stage, int dp);

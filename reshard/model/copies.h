/* What several sets of a checkpoint should hold alike: those of its stages, expert ranks or data-parallel
 * ranks. A view's shard may start from any of them, so they are joined as `replicas=` says. */
#pragma once

#include "reshard/model/checkpoint.h"

typedef VECTOR(const Param *) Holders;

/* Joins the pieces of `param` from those of its holders, the first of which it was made from. Comes after
 * checkpoint_identify() and before checkpoint_join(). Private state is left alone. */
void copies_join_param(Checkpoint *checkpoint, Param *param, const Holders *holders);

/* The same for the sets' tensors outside the model, once extras_join() has found them. */
void copies_join_extras(const Checkpoint *checkpoint, ShardSet *const *sets, size_t count);

/* Refuses because the two sets have different tensors outside the model. */
_Noreturn void copies_refuse_extras(const ShardSet *first, const ShardSet *set);

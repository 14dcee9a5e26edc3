/* The mp_rank files that ckptfs itself makes of a Hugging Face folder or a distributed checkpoint. They are
 * DeepSpeed's files, but hold the tensors of a family that has other files of its own.
 */
#pragma once

#include "reshard/model/checkpoint.h"

/* Refuses DeepSpeed's own files if family= names a family that has other files. */
void own_ranks_require(const Checkpoint *checkpoint, const ShardSet *set);

/* The path of the weights in such a file, or NULL if `root` is not one or has none. */
const char *own_ranks_weights(Arena *arena, const Object *root);

/* Once the model is read: if these are such files, and another family has rules for more of their tensors
 * than any of DeepSpeed's, nominates that family. */
void own_ranks_nominate(Checkpoint *checkpoint);

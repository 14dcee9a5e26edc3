/* Finding a shard that is a copy of another, which a mistake in copying a checkpoint can cause. */
#pragma once

#include "reshard/base/doubts.h"
#include "reshard/model/model.h"

/* Adds a doubt if all the pieces in one file have the CRCs of those in another. Reads no data, so files with
 * no CRCs are passed over. Only ranks of one set are compared, unless `across_sets`. */
void model_doubt_twins(Arena *arena, const Model *model, bool across_sets, Doubts *doubts);

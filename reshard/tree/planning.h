/* Taking a checkpoint through the stages that make a view of it. */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* A refusal that is about `mp` lists the sizes that would do. */
const Plan *plan_make(Arena *arena, const Checkpoint *checkpoint, const View *view, const char *location);

/* The values of `mp` with which the rest of the view can be presented, smallest first. */
size_t plan_valid_sizes(Arena *arena, const Checkpoint *checkpoint, const View *view, int sizes[MAX_RANKS]);

/* What as=megatron,optimizer=keep carries beside the params' state: Adam's options and count of steps, the
 * schedule, and the place in the data.
 *
 * The source may have any layout, but its job must be Megatron-LM or a fork: no other records the schedule,
 * by whose bounds a job finds its parameter groups. The view is for the distributed optimizer whatever the
 * source's was, since only that has one form for torch's Adam and for the fused ones.
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

typedef struct Run Run;

/* For the scan. Opens the file in which recent jobs keep their counts, if it is there. */
void run_open(Checkpoint *checkpoint);

/* Refuses unless a job would go on as the source's did. Sets the view's format. */
const Run *run_read(Plan *plan, const Checkpoint *checkpoint, const Family *target);

/* The plan's converted model, as a job would have saved it at that point of the run. Sets the plan's tag.
 * Refuses unless every parameter has Adam's state. */
const Model *run_resume(Plan *plan, const Run *run);

/* What as=,optimizer=keep carries beside the params' state, such as the parameter groups, the schedule and
 * the place in the data. Each program records these in its own way, so the target's writer supplies the code.
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* The source's training run, as one Resumer understands it. */
typedef struct Run Run;

typedef struct Resumer {
    /* For the scan: opens the files that `read` will need, if they are there. */
    void (*open)(Checkpoint *checkpoint);

    /* Before the passes. Refuses unless a job would go on as the source's did. May set the view's format. */
    const Run *(*read)(Plan *plan, const Checkpoint *checkpoint);

    /* After them. Returns the plan's model as a job would have saved it at that point of the run, and sets
     * the plan's tag. Refuses if a parameter lacks state that the job needs. */
    const Model *(*resume)(Plan *plan, const Run *run);
} Resumer;

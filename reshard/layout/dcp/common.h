/* common.pt: all that Megatron's torch_dist holds beside tensors and their objects. */
#pragma once

#include "reshard/plan/plan.h"

typedef struct {
    Object *optimizer;   /* NULL if the view has none */
    bool is_distributed; /* that optimizer */
    bool numbers_layers; /* the view has no stacks of layers */
} CommonPlan;

/* Describes the source's optimizer for the view's job, if it is kept. Refuses state that cannot be served by
 * name. */
CommonPlan common_plan(Plan *plan);

void common_add_files(Plan *plan, CommonPlan common);

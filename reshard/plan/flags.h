/* The command line of a job that loads a view. Megatron-LM checks shapes but not settings, so under the wrong
 * flags it loads another model without a word. */
#pragma once

#include "reshard/plan/plan.h"

/* Adds the family's "flags" to the notices, if it has any and the model records its settings. Call it after
 * the writer. */
void plan_tell_flags(Plan *plan);

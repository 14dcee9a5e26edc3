/* The files around the shards of a view with as=. */
#pragma once

#include "reshard/plan/plan.h"

/* Once the writer has added the shards: moves them into their tag, and adds the tracker, the configuration
 * and the tokenizer of config=. */
void plan_add_target_files(Plan *plan);

/* Whether a source file of this name would misdescribe what the plan puts beside it. */
bool plan_outdates(const Plan *plan, const char *name);

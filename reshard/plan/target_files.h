/* The files around the shards of a view with as=. */
#pragma once

#include "reshard/plan/plan.h"

/* Once the writer has added the shards: moves them into their tag, and adds the tracker, the configuration
 * and the tokenizer of config=. */
void plan_add_target_files(Plan *plan);

/* The source files that would misdescribe what a plan puts beside them. */
typedef struct {
    Strings names, patterns;
} Outdated;

Outdated plan_outdated(Arena *arena, const Plan *plan); /* none without as= */
bool outdated_includes(const Outdated *outdated, const char *name);

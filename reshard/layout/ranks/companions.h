/* Files that go with each rank's shard in the ranks layout: further weights ("parts" in a rules file), and
 * the optimizer where it has a file of its own ("trainer_state"). */
#pragma once

#include "reshard/base/pattern.h"
#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

typedef struct Companions Companions;

/* Opens those of the shard that `name` matched. Call it between checkpoint_identify() and _join(). */
Companions *companions_open(Checkpoint *checkpoint, const Match *name);

/* Finishes after checkpoint_join(). */
void companions_read(Checkpoint *checkpoint, Companions *companions);

/* Accepts NULL. */
void companions_add_files(Plan *plan, const Companions *companions);

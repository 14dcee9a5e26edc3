/* as=: a checkpoint in another family's terms.
 *
 *     source  --its name map-->  neutral form  --the target's name map-->  a made-up checkpoint
 *
 * The made-up checkpoint is what a job of the target family would have saved on one rank, so the target's
 * ordinary layout cuts and places it. Its traits are then read back by the target's own rules; one that comes
 * back changed is one that the target cannot express.
 */
#pragma once

#include "reshard/view/plan.h"

/* Replaces the plan's checkpoint with the made-up one. */
void convert_checkpoint(Plan *plan);

/* Once the layout has placed the shards: moves them into their tag, and adds the tracker and configuration.
 */
void convert_add_files(Plan *plan);

/* Whether a source file of this name would misdescribe what a converted plan puts beside it. */
bool convert_outdates(const Plan *plan, const char *name);

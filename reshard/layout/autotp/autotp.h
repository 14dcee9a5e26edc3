/* DeepSpeed's AutoTP, whose model files state how each tensor is cut. Their `universal_checkpoint_info` lists
 * parameters as regular expressions, each of which spells one name:
 *
 *     tp_replicated_parameter_patterns           whole on every rank, as buffers are
 *     parameter_with_row_parallelism_patterns    cut on axis 1
 *     parameter_with_sub_params                  fused; sub_param_shard_widths has each section's pieces
 *     autotp_unsupported_parameter_patterns      cut in a way that the files do not describe
 *     in no list                                 a linear layer's weight or bias, cut on axis 0
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* If AutoTP saved the set, gives its params their `stated` cuts. Call it between checkpoint_identify() and
 * checkpoint_join(). */
void autotp_read(Checkpoint *checkpoint, const ShardSet *set);

/* Makes the view's model files state the view's cuts, if the source's state theirs. */
void autotp_plan(Plan *plan);

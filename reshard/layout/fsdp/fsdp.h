/* FSDP's state as verl saves it: each rank writes its own DTensors with torch.save.
 *
 *     model_world_size_W_rank_R.pt         model.state_dict()
 *     optim_world_size_W_rank_R.pt         optimizer.state_dict()
 *     extra_state_world_size_W_rank_R.pt   the scheduler, and the rank's random state
 *     fsdp_config.json                     W again
 *
 * accelerate does the same under use_dcp=False, with other names.
 *
 * The files say how every tensor is cut, so no rules are needed. W is the model's `dp`.
 */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* A fallback, because version 0.1.0 passed these files through beside other checkpoints. */
extern const Reader fsdp_reader;
extern const Writer fsdp_writer;

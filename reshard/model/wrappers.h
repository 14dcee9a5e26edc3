/* What training wrappers add to the names of a model's tensors. */
#pragma once

#include "reshard/model/model.h"

/* Without what torch.compile, activation checkpointing and FSDP add at any depth. Returns `name` if it has
 * none. */
const char *name_unwrapped(Arena *arena, const char *name);

/* Whether it is the name of a tensor of a PeftModel. */
bool name_is_of_peft(const char *name);

/* Each param's name as the bare model has it, by index. That also lacks the prefix of DDP, and the attribute
 * under which a Lightning module holds the model. NULL for an entry of that module which is not the model's.
 */
const char **model_bare_names(Arena *arena, const Model *model);

/* One file that holds a whole model: a state dict of torch.save, bare or under a key, or safetensors. It is
 * the source itself, or what accelerate saves under FSDP's FULL_STATE_DICT. */
#pragma once

#include "reshard/model/checkpoint.h"

extern const Reader file_reader;

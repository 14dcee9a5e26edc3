/* PEFT's LoRA adapters, and lora=merge, which adds one into its base. */
#pragma once

#include "reshard/model/checkpoint.h"

#define ADAPTER_CONFIG "adapter_config.json"

/* Reads adapter_model.safetensors or .bin as it is. No writer presents that: it is for reports and for
 * merging. */
extern const Reader peft_reader;

/* Replaces the model of each checkpoint, whichever reader read it, with its base and that adapter merged. The
 * result has transformers' names and a description. Refuses a checkpoint that holds no adapter. */
void peft_merge(Folder *folder);

/* The tensors, not joined, of the PEFT file beside this config, by its path from the folder. NULL if there is
 * none. */
const Model *peft_read_beside(Folder *folder, const char *config_path);

/* llama.cpp's format: one file with the settings, the tokenizer and the weights. It is only written. Its
 * keys, names and mixes of types are data; see rules/targets/as-gguf.json. */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* Opens the files of the model's tokenizer, if it has one, and lists them in the model. */
void gguf_open_tokenizer(Checkpoint *checkpoint);

extern const Writer gguf_writer;

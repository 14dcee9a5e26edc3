/* llama.cpp's format: one file with the settings, the tokenizer and the weights. It is only written. Its
 * keys, names and mixes of types are data; see rules/targets/as-gguf.json. */
#pragma once

#include "reshard/plan/plan.h"

extern const Writer gguf_writer;

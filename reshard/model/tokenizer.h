/* The tokenizer that goes with a model, for a writer whose files contain it. */
#pragma once

#include "reshard/model/checkpoint.h"

/* Opens the files of the model's tokenizer, if it has one, and lists them in the model. */
void tokenizer_open(Checkpoint *checkpoint);

/* The tokenizer's file of this name, or NULL. */
Source *tokenizer_file(const Model *model, const char *name);

/* That file parsed, or NULL. */
const Object *tokenizer_json(Arena *arena, const Model *model, const char *name);

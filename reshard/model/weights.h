/* Reading state dicts into a model. */
#pragma once

#include "reshard/model/model.h"

/* The pattern of the keys under which programs save a state dict. */
#define WEIGHTS_KEYS "(model|module|state_dict|model_state_dict)"
/* How deep such a key may lie, as in {"app": {"model": ...}}. */
enum { WEIGHTS_KEY_DEPTH = 3 };

/* Adds the entries of the dict at `path` (NULL: the root) to the model and to the set, each
 * with `prefix` before its name. Ties those that are one tensor. Refuses unless all ranks agree on the names.
 */
void model_add_weights(Arena *arena, Model *model, ShardSet *set, const char *path, const char *prefix);

/* The same for a model that is only read to be merged into another. Its params and the set's list of them are
 * in `scratch`; their names and tensors are in `arena`. */
Model model_of_weights(Arena *arena, Arena *scratch, ShardSet *set, const char *path);

/* The first entry that rank 0 saved as the same elements in the same order, or NULL. */
Param *model_entry_of(const Model *model, const Tensor *tensor);
/* Whether rank 0 saved any entry in this storage. */
bool model_uses_storage(const Model *model, const Object *storage);

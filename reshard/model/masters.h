/* weights=master: the weights that the optimizer updates, which a job in half precision only rounds. */
#pragma once

#include "reshard/model/model.h"

/* Replaces the values of a model that is being read. `trained` is the same model, read with its optimizer
 * state. A tensor that has no master copy stays as it is. Refuses if none has one, and some are in half
 * precision. */
void model_take_masters(Arena *arena, Model *model, const Model *trained);

/* Whether a model that was read with its optimizer state has any. */
bool model_has_masters(const Model *model);

/* The param's whole tensor. Reading it fails wherever it differs from its master weights after rounding. A
 * job loads weights together with state, so this stops it from training on state taken from the wrong
 * offsets. */
const Logical *masters_check(Arena *arena, const Param *param);

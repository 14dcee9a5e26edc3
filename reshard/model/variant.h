/* Which architecture a model is of. */
#pragma once

#include "reshard/model/model.h"

/* The variant of the model's family: the one that its `model_type` names. With none, the one that has most of
 * its tensors and settings and contradicts none; of several, the one nearest to the base. */
const Family *model_variant(Arena *arena, const Model *model, const Family *family);

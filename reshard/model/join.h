/* From pieces to whole tensors. */
#pragma once

#include "reshard/model/model.h"

/* Finds every tensor's rule, and joins its pieces. A tensor with no rule and no stated cut gets cut_unknown.
 */
void model_join(Arena *arena, Model *model, Facts *facts);
/* Refuses if any tensor has no rule. For whatever must cut the model anew, or must have it whole. */
void model_require_cuts(Arena *arena, const Model *model);

/* How many of the model's entries some rule of the family names, whatever its condition. */
size_t model_count_covered(const Model *model, const Family *family);

/* A tied tensor with no rule of its own takes that of another of its names. No built-in rule applies where
 * the files state the cut. */
const Rule *param_rule(const Param *param, const Family *family, Facts *facts);

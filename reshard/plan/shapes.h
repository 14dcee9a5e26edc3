/* A wrong cut has the right shapes, and loads without an error. So before a view relies on how the source's
 * tensors are cut, every other sign of the layout must agree with the rules.
 */
#pragma once

#include "reshard/plan/plan.h"

/* Checks each tensor's shape against its rule's, and adds the family's doubts. */
void plan_check_shapes(Plan *plan, const Model *source);

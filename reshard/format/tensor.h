/* How torch spells tensors in a pickle. With S a storage, T a tensor and H an empty OrderedDict:
 *
 *   _rebuild_tensor(S, offset, size, stride)                                      a TENSOR
 *   _rebuild_tensor_v2(S, offset, size, stride, requires_grad, H[, flags])        a TENSOR
 *   _rebuild_tensor_v3(S, offset, size, stride, requires_grad, H, dtype[, flags]) a TENSOR
 *   _rebuild_parameter[_with_state](T, requires_grad, H[, state])                 an INSTANCE around T
 *   _rebuild_from_type[_v2](function, type, arguments, state)                     an INSTANCE, see below
 *
 * Every other _rebuild_* call is an exotic tensor, and stays a plain INSTANCE.
 */
#pragma once

#include "reshard/format/object.h"

/* A subclass's `arguments` are those of one of the first three calls, which torch makes when it loads. In the
 * graph, the TENSOR stands in their place. */
enum { SUBCLASS_FUNCTION, SUBCLASS_TYPE, SUBCLASS_TENSOR, SUBCLASS_STATE, SUBCLASS_ARGUMENTS };

bool tensor_is_subclass(const Object *object);

/* Whether shape_elements() would accept a shape that object_shape() gave. */
bool shape_is_possible(const Shape *shape);

/* What stands for this call in a graph. Refuses a tensor that reaches outside its storage. */
Object *tensor_from_call(Arena *arena, Object *callable, Object *arguments, const char *name);

/* The order in which a Megatron job makes its parameters. torch_dist does not record it, so it comes from the
 * rules. */
#pragma once

#include "reshard/model/checkpoint.h"

typedef struct {
    Param *param;
    int layer;  /* or BEFORE_LAYERS, or AFTER_LAYERS */
    int expert; /* or -1 */
    int64_t place[3];
} OrderedParam;

enum { BEFORE_LAYERS = -1, AFTER_LAYERS = INT32_MAX };

typedef VECTOR(OrderedParam) OrderedParams;

/* Those that are trained. Refuses one that the rules give no place. */
OrderedParams params_in_order(Arena *arena, Checkpoint *checkpoint);

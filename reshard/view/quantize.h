/* quant=: which weights are quantized, and where their scales go. Each rank's piece is quantized on its own.
 */
#pragma once

#include "reshard/model/quantized.h"
#include "reshard/view/plan.h"

/* A layer's weights under DeepSpeed's scheme: QKV, attention output, MLP in, MLP out. */
enum { INT8_KINDS = 4 };

/* The scales of one shard under that scheme: for each kind, a list in the order of the weights. */
typedef struct {
    VECTOR(const Recipe *) kinds[INT8_KINDS];
} GroupScales;

/* Refuses a scheme that is not defined for this model, or for these shapes. */
void plan_quantization(Plan *plan);

/* Without quant=, what the source has quantized stays so. */
bool plan_quantizes(const Plan *plan, const Param *param);

QuantizedPiece quantize_piece(Arena *arena, const Plan *plan, const Param *param, int rank,
                              GroupScales *scales);

/* [layers][kinds][groups], shorter rows padded with zeros; NULL if there are none. */
const Logical *group_scales_table(Arena *arena, const GroupScales *scales);

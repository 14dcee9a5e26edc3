/* quant=: which weights are quantized, and where their scales go. Each piece is quantized on its own. */
#pragma once

#include "reshard/model/quantized.h"
#include "reshard/plan/plan.h"

/* A layer's weights under DeepSpeed's scheme: QKV, attention output, MLP in, MLP out. */
enum { INT8_KINDS = 4 };

/* The scales of one shard under that scheme: for each kind, a list in the order of the weights. */
typedef struct {
    VECTOR(const Recipe *) kinds[INT8_KINDS];
} GroupScales;

/* Refuses a quant= that the writer's files cannot hold. */
void plan_check_codec(const Plan *plan, const Writer *writer);

/* Sets the codecs that shards can hold; without quant=, what the source has quantized stays so. Refuses a
 * scheme that is not defined for this model, or for these shapes. */
void plan_quantization(Plan *plan);

static inline const Codec *plan_codec(const Plan *plan, const Param *param)
{
    return plan->codecs[param->index];
}

/* One rank's piece of a weight that has a codec, encoded from its values. */
Encoded plan_encode(Arena *arena, const Plan *plan, const Param *param, int rank);

/* The same for a shard, which keeps stored integers if it can. Group scales are added to `scales`; others go
 * beside it as `<key>_scale`. */
Encoded quantize_piece(Arena *arena, const Plan *plan, const Param *param, int rank, GroupScales *scales);

/* [layers][kinds][groups], shorter rows padded with zeros; NULL if there are none. */
const Logical *group_scales_table(Arena *arena, const GroupScales *scales);

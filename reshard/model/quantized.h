/* Sources in GLM-130B's row scheme: an int8 `weight` beside a float16 `weight_scale`, made rank by rank. The
 * pair becomes one param of float16 values, so rules and conversions see an ordinary weight. */
#pragma once

#include "reshard/codec/codec.h"
#include "reshard/model/model.h"

/* What the files hold of such a param. */
typedef struct QuantizedRows {
    const Codec *codec;
    const Logical **values; /* each rank's */
    const Logical **scales; /* likewise */
} QuantizedRows;

/* Pairs up the weights of the family's "quant_rows", and takes their scales out of the model. Call it before
 * model_join(). */
void model_pair_scales(Arena *arena, Model *model, const Codec *codec);

/* Whether every row of every piece can keep a stored scale: it must not take columns of two source ranks. */
bool quantized_can_keep(const Param *param, const Cut *cut, int ranks);

/* If so, one rank's stored integers and scales. */
Encoded quantized_keep(Arena *arena, const Param *param, int rank, int ranks, Replicas replicas);

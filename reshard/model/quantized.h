/* Sources in GLM-130B's row scheme: an int8 `weight` beside a float16 `weight_scale`, made rank by rank. The
 * pair becomes one param of float16 values, so rules and conversions see an ordinary weight. */
#pragma once

#include "reshard/model/model.h"

/* What the files hold of such a param. */
typedef struct QuantizedRows {
    int bits;               /* 8, or 4 with two columns to a byte */
    const Logical **values; /* each rank's */
    const Logical **scales; /* likewise */
} QuantizedRows;

/* Pairs up the weights that match `patterns`, and takes their scales out of the model and of `sets`. Call it
 * before model_lift(). */
void model_pair_scales(Arena *arena, Model *model, ShardSet *const *sets, size_t count,
                       const Strings *patterns, int bits);

typedef struct {
    const Logical *weight;
    const Logical *scale; /* to go beside it as `<key>_scale`, or NULL */
} QuantizedPiece;

/* Whether every row of every piece can keep a stored scale: it must not take columns of two source ranks. */
bool quantized_can_keep(const Param *param, const Cut *cut, int ranks);

/* If so, one rank's stored integers and scales. */
QuantizedPiece quantized_keep(Arena *arena, const Param *param, int rank, int ranks, Replicas replicas);

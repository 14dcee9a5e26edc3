/* Tensors outside the model and the optimizer, such as averaged weights. Every rank should hold the same. */
#pragma once

#include "reshard/model/model.h"

typedef struct Extra {
    Object **stored;      /* each rank's TENSOR or STORAGE; NULL where a rank has none */
    const Logical *value; /* NULL if it follows a parameter */
    const Param *follows; /* the model's tensor that it is another name of */
} Extra;

/* Finds them in the set's templates, once its weights are read. Private state is left alone. */
void extras_join(Arena *arena, ShardSet *set, const Model *model, const Family *family, Replicas replicas);

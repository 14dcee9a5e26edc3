/* Logical tensors that are others in a different order. A row is an entry of axis 0. */
#pragma once

#include "reshard/tensor/logical.h"

/* A matrix's transpose. Any other tensor is returned as it is. */
const Logical *logical_transpose(Arena *arena, const Logical *tensor);

/* The rows of each part are divided into `groups` equal runs, and the parts take turns:
 *
 *     Q0 Q1,  K0 K1,  V0 V1    ->    Q0 K0 V0 | Q1 K1 V1
 *
 * The parts must agree in type and on every other axis. */
const Logical *logical_interleave(Arena *arena, const Logical *const *parts, size_t count, int64_t groups);

/* The inverse, for one part: `run` rows from row `start` of each of the tensor's `groups`. */
const Logical *logical_pick(Arena *arena, const Logical *tensor, int64_t groups, int64_t start, int64_t run);

/* In each group of `outer` x `inner` rows, row i * inner + j becomes row j * outer + i. */
const Logical *logical_shuffle(Arena *arena, const Logical *tensor, int64_t outer, int64_t inner);

/* The CRC-32 of a source record, added up block by block in any order. Private to this folder. */
#pragma once

#include "reshard/recipe/audit.h"
#include "reshard/recipe/nodes/crc.h"

typedef struct Sum Sum;

/* The one Sum of all Records at this place, held until `arena` is freed. */
Sum *sums_hold(Arena *arena, Sums *sums, const Record *record);

/* In these, `range` is part of a Record that has this Sum. */

/* Whether a block that the range touches is yet to be taken by any thread. */
bool sum_lacks(const Sum *sum, Range range);

/* Adds the blocks that the range touches. Those that another thread is at are left to it, unless the caller
 * `waits`. Once the sum is whole and right, the record is marked as verified. */
bool sum_add(Reading *reading, Sum *sum, Range range, bool waits);

/* For a sum that is whole. */
uint32_t sum_value(const Sum *sum);

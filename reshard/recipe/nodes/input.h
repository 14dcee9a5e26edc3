/* Ranges as the input of a kernel: left where they lie if that is possible, else staged in scratch memory,
 * whose scope is the caller's. Private to this folder. */
#pragma once

#include "reshard/recipe/nodes/node.h"

/* `range` is not empty, and a LARGE_STEP at most. */
bool input_from_range(Reading *reading, Range range, KernelInput *in);

/* The range from the first to the last byte of a part's first `rows` rows. */
static inline Range row_part_span(RowPart part, uint64_t rows)
{
    return (Range){part.from, part.offset, (rows - 1) * part.stride + part.run};
}

/* Those rows, which together are about a band at most. */
bool input_from_rows(Reading *reading, RowPart part, size_t rows, KernelPart *in);

/* Going through the values of a tensor, or of two side by side. Each function reports what it finds, a failed
 * read included, under `name`, and returns whether all was well. */
#pragma once

#include "reshard/model/logical.h"
#include "reshard/report/verify.h"

/* The CRCs of the source records behind a recipe. */
bool measure_records(Verifier *verifier, const Recipe *recipe);

/* NaNs and infinities. */
bool measure_finite(Verifier *verifier, Arena *scratch, const char *name, const Logical *tensor);

/* Two tensors of one shape, by value: a NaN equals a NaN, and the two zeros are one. */
bool measure_difference(Verifier *verifier, Arena *scratch, const char *name, const Logical *a,
                        const Logical *b);

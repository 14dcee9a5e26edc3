/* Going through the values of a tensor, or of two side by side. Each function reports what it finds, a failed
 * read included, under `name`. */
#pragma once

#include "reshard/report/verify.h"
#include "reshard/tensor/logical.h"

/* The CRCs of the source records behind a recipe, which may be NULL. Reads only what the other functions have
 * not yet read of them. */
void measure_records(Verifier *verifier, const Recipe *recipe);

/* Its records and, if they are sound, its NaNs and infinities. */
void measure_tensor(Verifier *verifier, Arena *scratch, const char *name, const Logical *tensor);

/* Two tensors of one shape, by value: a NaN equals a NaN, and the two zeros are one. Returns whether they
 * are equal. */
bool measure_difference(Verifier *verifier, Arena *scratch, const char *name, const Logical *a,
                        const Logical *b);

/* The same for tensors of one type, but it reports nothing. */
bool measure_equal(Verifier *verifier, Arena *scratch, const Logical *a, const Logical *b);

/* Tells how far `rounded` lies from `exact`: as a share of the latter's root mean square, and at most. Both
 * have a type that the kernels compute in. */
void measure_error(Verifier *verifier, Arena *scratch, const char *name, const Logical *exact,
                   const Logical *rounded);

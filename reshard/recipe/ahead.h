/* Read-ahead. Storage is asked early for what a sequential reader will want, and a spare core computes it.
 * Both start at nothing and grow with what has been read. Prefetching fills the page cache in small pages,
 * because huge ones would read too much for a merge of tensors of a few MiB. Private to this folder. */
#pragma once

#include "reshard/recipe/sweep.h"

typedef struct Ahead Ahead;

Ahead *ahead_open(Runtime *runtime, Error *error);
void ahead_close(Ahead *ahead); /* accepts NULL */

/* Call it before reading this range of a file. Returns what to prefetch beyond it, which is best left until
 * the reader has its bytes. */
Forecast ahead_notice(Ahead *ahead, Reading *reading, Range range);
void forecast_prefetch(Reading *reading, const Forecast *forecast);

/* See recipe_prepare(). */
void ahead_prepare(Ahead *ahead, const Readable *what);

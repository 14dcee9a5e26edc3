/* A doubt is something that may be right but that the files do not settle: a layout that was assumed, a
 * setting that no list knows, an option with nothing to act on. It is a warning, or a refusal under
 * strict=on. What is known to be wrong is no doubt, and is always refused.
 *
 * A doubt's text names the file or setting, the cause, and the option that settles it.
 */
#pragma once

#include "reshard/base/arena.h"

typedef Strings Doubts;

/* Adds one, unless the list has it. */
void doubts_add(Arena *arena, Doubts *doubts, const char *format, ...) PRINTF_LIKE(3, 4);

/* Warns of each. If `strict`, refuses with the first and warns of the others. */
void doubts_raise(const Doubts *doubts, bool strict);

/* The same for one doubt, for code that does not unwind. Returns false if `strict`. */
bool doubt_raise(bool strict, Error *error, const char *format, ...) PRINTF_LIKE(3, 4);

/* What to say about a file that cannot be parsed. `name` is what messages call it. */
#pragma once

#include "reshard/recipe/recipe.h"

/* Refuses with "NAME is damaged: CAUSE" and the way out. */
_Noreturn void refuse_damaged(const char *name, const char *format, ...) PRINTF_LIKE(2, 3);
_Noreturn void refuse_cut_off(const char *name, const char *format, ...) PRINTF_LIKE(2, 3);

/* Refuses with "NAME holds more than LIMIT THINGS". */
_Noreturn void refuse_over_limit(const char *name, uint64_t limit, const char *things);

typedef enum { FORMAT_UNKNOWN, FORMAT_ZIP, FORMAT_LEGACY, FORMAT_SAFETENSORS, FORMAT_PICKLE } Format;

/* Goes by the first bytes alone. */
Format format_of(const Recipe *file);

/* Refuses a file that is not in the `expected` format, saying what it seems to be instead. */
_Noreturn void refuse_foreign(const Recipe *file, const char *name, const char *expected);

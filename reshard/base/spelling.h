/* For naming what a mistyped word may have meant. */
#pragma once

#include <stddef.h>

/* Edits between two words, a swap of neighbours being one. Looks at their first 32 letters. */
size_t edit_distance(const char *a, const char *b);

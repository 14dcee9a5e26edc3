/* Patterns for the names of tensors and files. A pattern matches a whole name:
 *
 *     *          any text, or none
 *     {layer}    a decimal number, captured under that name; {rank:02} is written with at least two digits
 *     (a|b|)     one of these texts
 */
#pragma once

#include <stdint.h>

#include "reshard/base/arena.h"

enum { MAX_CAPTURES = 8 };

typedef struct {
    const char *field; /* points at the `*` or `{` in the pattern */
    const char *text;  /* points into the name */
    size_t size;
} Capture;

typedef struct {
    const char *name;
    Capture captures[MAX_CAPTURES];
    size_t count;
} Match;

/* What is wrong with the pattern, or NULL. The other functions take only valid ones. */
const char *pattern_problem(const char *pattern);

/* `match` may be NULL. A `*` takes as little as it can. */
bool pattern_match(const char *pattern, const char *name, Match *match);
bool pattern_match_any(const Strings *patterns, const char *name, Match *match);

/* Appends the text once for each choice in its first (a|b), or as it is if it has none. Takes any text. */
void pattern_choices(Arena *arena, const char *text, Strings *texts);

/* The number captured as `field`, or -1. */
int64_t match_number(const Match *match, const char *field);

/* Makes it as if the match had also captured this number. `field` is written "{name}". */
void match_add_number(Arena *arena, Match *match, const char *field, int64_t number);

/* The matched name with another number for `field`. */
const char *match_renumber(Arena *arena, const Match *match, const char *field, int64_t number);

/* `pattern`, written out with the match's numbers by name, its `*` texts in order, and first choices. */
const char *pattern_fill(Arena *arena, const char *pattern, const Match *match);

/* The values that options take. Each function refuses, with EINVAL, a text that is not such a value. */
#pragma once

#include <errno.h>

#include "reshard/base/dtype.h"

/* One `key=value`, as typed. */
typedef struct {
    Arena *arena;
    const char *key;
    const char *text;
} Value;

#define refuse_option(...) refuse_code(EINVAL, __VA_ARGS__)

int value_number(const Value *value, int least, int most);
bool value_is_on(const Value *value);
const DType *value_dtype(const Value *value);
const char *value_device(const Value *value);

/* Bytes, as "4096", "512M" or "1.5T", in powers of 1024. */
uint64_t value_size(const Value *value);

/* The text's position among `choices`, which are written as "keep|drop"; or the text itself. */
int value_choice(const Value *value, const char *choices);
const char *value_among(const Value *value, const char *choices);

/* A short word of letters, digits and "_.": a dash would end it in a view's name. */
void value_word(const Value *value, char *out, size_t size);

/* Appends names that stand between colons. */
void value_names(const Value *value, Strings *names);

/* An absolute path, which need not exist. */
const char *value_path(const Value *value);

/* Numbers between colons that start at 0 and never fall. Returns how many, at least 2, and zeroes the rest of
 * `bounds`. */
int value_bounds(const Value *value, int *bounds, int most);

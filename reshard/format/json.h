/* JSON documents as objects. */
#pragma once

#include "reshard/format/object.h"

/* Accepts a byte order mark, and Python's NaN and Infinity. 1 is an INT and 1.0 a FLOAT, so both are written
 * back as they came. A syntax error is refused with `name`, line and column. If `lines` is not NULL, it
 * receives the line number of each key and value, by address, as a uintptr_t. */
Object *json_read(Arena *arena, const char *text, size_t size, const char *name, Map *lines);

/* Indented, valid UTF-8, with a final newline. Refuses an object that JSON cannot hold. */
const char *json_write(Arena *arena, const Object *root);

/* The same with no white space at all. */
const char *json_write_compact(Arena *arena, const Object *root);

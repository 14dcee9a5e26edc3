/* JSON documents as objects. */
#pragma once

#include "reshard/format/object.h"

/* Reads as Python does: NaN and Infinity are numbers, integers may pass 64 bits, and the last of duplicate
 * keys counts. Accepts a byte order mark. 1 is an INT and 1.0 a FLOAT, so both are written
 * back as they came. A syntax error is refused with `name`, line and column. Each key and value has its
 * `line`. */
Object *json_read(Arena *arena, const char *text, size_t size, const char *name);

/* Indented, valid UTF-8, with a final newline. Refuses an object that JSON cannot hold. */
const char *json_write(Arena *arena, const Object *root);

/* The same with no white space at all. */
const char *json_write_compact(Arena *arena, const Object *root);

/* ---- Documents with a list or an object too large to hold as objects ---- */

typedef struct {
    const char *text;
    size_t size;
} JsonText;

/* Returns the list or object under `key` in the document's member `outer`, and leaves an empty one in its
 * place, in a copy with the same line numbers. The result is empty if there is none, or the document is cut
 * off. */
JsonText json_take_out(Arena *arena, JsonText *document, const char *outer, const char *key);

/* Passes such a list or object to `take`, some thousands of items at a time, which last for the call. */
void json_read_slices(Arena *arena, JsonText container, const char *name,
                      void (*take)(void *context, const Object *slice), void *context);

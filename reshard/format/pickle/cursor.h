/* A pickle's bytes, taken in order: from memory, or from a file in which no one knows where it ends. */
#pragma once

#include "reshard/recipe/recipe.h"

typedef struct {
    const char *name; /* for messages */
    Arena *arena;     /* holds what is fetched from `file` */
    const Recipe *file;
    uint64_t size;
    uint64_t offset;  /* of the next byte */
    const char *next; /* bytes at hand, from `offset` on */
    size_t at_hand;
    char *window; /* what was last fetched from the file */
    size_t window_size;
} Cursor;

Cursor cursor_from_memory(const char *bytes, size_t size, const char *name);
Cursor cursor_from_file(Arena *arena, const Recipe *file, const char *name);

/* Each refuses at the end of the input, and past MAX_PICKLE_BYTES. Bytes last until the next call. */
const char *cursor_take(Cursor *input, uint64_t size);
uint64_t cursor_number(Cursor *input, size_t size);                 /* little-endian */
const char *cursor_line(Cursor *input, Arena *arena, size_t *size); /* a copy, without the newline */

/* Walks the byte stream of a KernelInput. The caller keeps it within the window. */
#pragma once

#include "kernels/kernels.h"

typedef struct {
    const KernelPart *parts;
    size_t part_count;
    size_t row_size;
    size_t row;
    size_t part;
    size_t offset; /* in the part's run, and always short of its end */
} Cursor;

/* A cursor `offset` bytes into a window that is not empty. */
Cursor cursor_at(const KernelInput *in, size_t offset);

void cursor_skip(Cursor *cursor, size_t size);

/* Copies the next `size` bytes and moves past them. */
void cursor_copy(Cursor *cursor, void *out, size_t size);

/* The next byte, and how many follow it in memory, itself included. */
static inline const uint8_t *cursor_data(const Cursor *cursor)
{
    const KernelPart *part = &cursor->parts[cursor->part];
    return (const uint8_t *)part->data + cursor->row * part->stride + cursor->offset;
}

static inline size_t cursor_run(const Cursor *cursor)
{
    return cursor->parts[cursor->part].run - cursor->offset;
}

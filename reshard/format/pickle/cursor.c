#include "reshard/format/pickle/cursor.h"

#include "reshard/format/bytes.h"
#include "reshard/format/diagnose.h"
#include "reshard/format/limits.h"

Cursor cursor_from_memory(const char *bytes, size_t size, const char *name)
{
    return (Cursor){.name = name, .size = size, .next = bytes, .at_hand = size};
}

Cursor cursor_from_file(Arena *arena, const Recipe *file, const char *name)
{
    return (Cursor){.name = name, .arena = arena, .file = file, .size = recipe_size(file), .next = ""};
}

/* Tensor data follows the pickle, so looking ahead grows only with what has been taken. */
static void fetch(Cursor *input, uint64_t needed)
{
    uint64_t left = input->size - input->offset;
    uint64_t size = needed + input->offset / 4 + 1024;
    arena_release(input->arena, input->window, input->window_size);
    input->window_size = input->at_hand = size < left ? size : left;
    input->next = input->window = arena_alloc(input->arena, input->window_size, 1);
    recipe_fetch(input->file, input->offset, input->window_size, input->window);
}

const char *cursor_take(Cursor *input, uint64_t size)
{
    if (size > input->size - input->offset)
        refuse_cut_off(input->name, "it ends in the middle of a pickle");
    if (input->offset + size > MAX_PICKLE_BYTES)
        refuse_over_limit(input->name, MAX_PICKLE_BYTES, "bytes of pickled data beside its tensors");
    if (size > input->at_hand)
        fetch(input, size);
    const char *bytes = input->next;
    input->next += size;
    input->at_hand -= size;
    input->offset += size;
    return bytes;
}

uint64_t cursor_number(Cursor *input, size_t size)
{
    return little_endian(cursor_take(input, size), size);
}

const char *cursor_line(Cursor *input, Arena *arena, size_t *size)
{
    char line[MAX_NAME_BYTES];
    for (*size = 0; *size < sizeof line; ++*size) {
        line[*size] = *cursor_take(input, 1);
        if (line[*size] == '\n')
            return arena_copy(arena, line, *size);
    }
    refuse_damaged(input->name, "its pickle has a name of over %d bytes", MAX_NAME_BYTES);
}

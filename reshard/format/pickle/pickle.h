/* Pickles, with the persistent ids through which torch refers to storages. */
#pragma once

#include "reshard/format/pickle/cursor.h"
#include "reshard/format/torch.h"

/* Gives the object that a persistent id stands for. `id` lasts until the parse ends. A STORAGE is kept as it
 * is, so it has to be in the graph's arena. */
typedef Object *(*Resolver)(void *context, const Object *id);

/* Parses one pickle and leaves `input` just past it. `resolve` and `interner` may be NULL. */
Graph pickle_parse(Arena *arena, Cursor *input, Resolver resolve, void *context, Interner *interner);

/* The same for a caller that soon frees `arena`: it saves a copy, by leaving the parser's garbage there. The
 * graph may nest to any depth, and equal numbers, strings, tuples and shapes in it may be one object. */
const Object *pickle_glance(Arena *arena, Cursor *input);

typedef struct {
    Buffer bytes;
    Objects storages; /* in order of first use; each one's key is its position */
} Pickle;

/* Uses an opcode that weights_only=True refuses only for an object that cannot have been pickled without. */
Pickle pickle_write(Arena *arena, Graph graph);

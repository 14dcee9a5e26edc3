/* The bytes of a pickle being written: opcodes, the memo, and values that refer to nothing else. */
#pragma once

#include "reshard/format/pickle/opcode.h"
#include "reshard/format/pickle/pickle.h"

typedef struct {
    Arena *arena;
    Pickle pickle;
    uint32_t memo_size;
    Map by_address;               /* memo slots */
    Map by_content[OBJECT_TUPLE]; /* the same for immutable values, by kind */
    Map storage_keys;
} Emitter;

typedef struct {
    uint32_t index;
    bool filled;
    bool entered; /* writing the object has begun */
} MemoSlot;

void emit_opcode(Emitter *emitter, Opcode opcode);
void emit_counted(Emitter *emitter, Opcode opcode, uint64_t argument, size_t width);

MemoSlot *memo_slot_of(Emitter *emitter, const Object *object);
void emit_put(Emitter *emitter, MemoSlot *slot);
void emit_get(Emitter *emitter, const MemoSlot *slot);

void emit_string(Emitter *emitter, const char *text);
void emit_integer(Emitter *emitter, int64_t value);
void emit_sizes(Emitter *emitter, const int64_t *sizes, int64_t count); /* as a tuple */
void emit_global(Emitter *emitter, const char *module, const char *name);

/* Anything but a container, an instance or a tensor. Equal strings are written once, however many objects
 * hold them. */
void emit_scalar(Emitter *emitter, const Object *object);

/* The function that rebuilds `tensor`; and its arguments up to the flags, after a mark. */
void emit_tensor_function(Emitter *emitter, const Tensor *tensor);
void emit_tensor_arguments(Emitter *emitter, const Tensor *tensor);

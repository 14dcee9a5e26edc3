/* The state of an unpickler: a stack with marks, and a memo. Every operation refuses what a damaged or
 * hostile pickle could ask of it. read.c says what each opcode does with them.
 */
#pragma once

#include "reshard/format/pickle/pickle.h"

typedef struct {
    Arena *arena;   /* for objects */
    Arena *scratch; /* for all else in here */
    Cursor *input;
    Objects stack;
    VECTOR(size_t) marks;
    Objects memo; /* may have gaps */
    size_t memoized;
    uint64_t pushed;
    uint64_t max_pushed;
    uint64_t reused;
    Map keys[OBJECT_GLOBAL + 1]; /* for each kind, by content: keys that a mapping matches by address */

    /* For a glance, in which equal immutable values are one object. */
    bool shares;
    Map integers; /* by value */
    Map strings;  /* by value */
    Map tuples;   /* by the addresses of their items */
    Map sizes;    /* torch.Size, by the address of the call's arguments */
} Machine;

/* Objects taken off the stack; valid until the next push. */
typedef struct {
    Object **items;
    size_t count;
} Operands;

_Noreturn void machine_refuse(const Machine *machine, const char *cause);

void machine_push(Machine *machine, Object *object);
Object *machine_top(const Machine *machine);
Object *machine_pop(Machine *machine);
Operands machine_pop_many(Machine *machine, size_t count);

void machine_mark(Machine *machine);
Operands machine_pop_marked(Machine *machine);
size_t machine_depth(const Machine *machine); /* of the stack, above the last mark */

void machine_memoize(Machine *machine, uint64_t index);
Object *machine_recall(const Machine *machine, uint64_t index);

/* Accounts for work on `size` bytes that may have come from the memo, where a few bytes of input name them.
 */
void machine_reuse(Machine *machine, uint64_t size);

#include "reshard/format/pickle/machine.h"

#include <inttypes.h>

#include "reshard/format/diagnose.h"
#include "reshard/format/limits.h"

void machine_refuse(const Machine *machine, const char *cause)
{
    refuse_damaged(machine->input->name, "%s, at byte %" PRIu64 " of its pickle", cause,
                   machine->input->offset);
}

static void count_object(Machine *machine)
{
    if (++machine->pushed > machine->max_pushed)
        refuse_over_limit(machine->input->name, machine->max_pushed, "pickled objects");
}

void machine_push(Machine *machine, Object *object)
{
    count_object(machine);
    PUSH(machine->scratch, machine->stack, object);
}

size_t machine_depth(const Machine *machine)
{
    return machine->stack.count - (machine->marks.count ? machine->marks.items[machine->marks.count - 1] : 0);
}

static void need(const Machine *machine, size_t count)
{
    if (machine_depth(machine) < count)
        machine_refuse(machine, "an operand is missing");
}

Object *machine_top(const Machine *machine)
{
    need(machine, 1);
    return machine->stack.items[machine->stack.count - 1];
}

Operands machine_pop_many(Machine *machine, size_t count)
{
    need(machine, count);
    machine->stack.count -= count;
    return (Operands){count ? machine->stack.items + machine->stack.count : NULL, count};
}

Object *machine_pop(Machine *machine)
{
    return machine_pop_many(machine, 1).items[0];
}

void machine_mark(Machine *machine)
{
    count_object(machine);
    PUSH(machine->scratch, machine->marks, machine->stack.count);
}

Operands machine_pop_marked(Machine *machine)
{
    if (!machine->marks.count)
        machine_refuse(machine, "a mark is missing");
    Operands operands = machine_pop_many(machine, machine_depth(machine));
    machine->marks.count--;
    return operands;
}

void machine_memoize(Machine *machine, uint64_t index)
{
    /* Picklers number their memo from 0 or 1 up, an entry to an object. */
    if (index > machine->pushed + UINT8_MAX)
        machine_refuse(machine, "a memo index is out of range");
    Objects before = machine->memo;
    while (machine->memo.count <= index)
        PUSH(machine->scratch, machine->memo, NULL);
    if (before.items != machine->memo.items)
        arena_release(machine->scratch, (void *)before.items, before.capacity * sizeof(Object *));
    machine->memoized += !machine->memo.items[index];
    machine->memo.items[index] = machine_top(machine);
}

Object *machine_recall(const Machine *machine, uint64_t index)
{
    if (index >= machine->memo.count || !machine->memo.items[index])
        machine_refuse(machine, "a memo entry is missing");
    return machine->memo.items[index];
}

void machine_reuse(Machine *machine, uint64_t size)
{
    machine->reused += size > UINT8_MAX ? size : 0; /* less costs no more than any object */
    if (machine->reused > MAX_REUSE * (machine->input->offset + MAX_NAME_BYTES))
        refuse_over_limit(machine->input->name, MAX_REUSE,
                          "bytes of keys and names for each byte of its pickle");
}

/* What each opcode does. Calls are recorded, never made. */
#include <errno.h>
#include <stdlib.h>

#include "reshard/format/bytes.h"
#include "reshard/format/diagnose.h"
#include "reshard/format/limits.h"
#include "reshard/format/pickle/machine.h"
#include "reshard/format/pickle/opcode.h"
#include "reshard/format/tensor.h"

/* ---- Scalars ---- */

static Object *make_int(Machine *machine, int64_t value)
{
    if (!machine->shares)
        return object_int(machine->arena, value);
    void **shared = map_place(machine->scratch, &machine->integers, &value, sizeof value);
    return *shared ? *shared : (*shared = object_int(machine->arena, value));
}

static Object *read_bytes(Machine *machine, ObjectKind kind, size_t width)
{
    uint64_t size = cursor_number(machine->input, width);
    const char *bytes = cursor_take(machine->input, size);
    if (!machine->shares || kind != OBJECT_STRING)
        return object_bytes(machine->arena, kind, bytes, size);
    void **shared = map_place(machine->scratch, &machine->strings, bytes, size);
    return *shared ? *shared : (*shared = object_bytes(machine->arena, kind, bytes, size));
}

static Object *read_long(Machine *machine, size_t width)
{
    uint64_t size = cursor_number(machine->input, width);
    const uint8_t *bytes = (const uint8_t *)cursor_take(machine->input, size);
    while (size > 1 && bytes[size - 1] == (bytes[size - 2] & 0x80 ? 0xff : 0))
        size--;
    if (size > sizeof(int64_t))
        return object_bytes(machine->arena, OBJECT_BIG_INT, bytes, size);
    uint64_t sign = size ? (uint64_t)1 << (8 * size - 1) : 0;
    return object_int(machine->arena, (int64_t)((little_endian(bytes, size) ^ sign) - sign));
}

/* Python 2 spells a 64-bit int in decimal, whatever the protocol. */
static Object *read_decimal(Machine *machine)
{
    size_t size;
    const char *digits = cursor_line(machine->input, machine->arena, &size);
    if (!strcmp(digits, "00") || !strcmp(digits, "01"))
        return object_bool(machine->arena, digits[1] == '1');
    char *end;
    errno = 0;
    int64_t value = strtoll(digits, &end, 10);
    if (errno || !size || end != digits + size)
        machine_refuse(machine, "an integer is misspelled");
    return object_int(machine->arena, value);
}

static Object *read_float(Machine *machine)
{
    uint64_t bits = __builtin_bswap64(cursor_number(machine->input, sizeof bits));
    double value;
    memcpy(&value, &bits, sizeof value);
    return object_float(machine->arena, value);
}

static Object *read_extension(Machine *machine, size_t width)
{
    Object *extension = object_int(machine->arena, (int64_t)cursor_number(machine->input, width));
    extension->kind = OBJECT_EXTENSION;
    return extension;
}

static const char *checked_name(Machine *machine, const char *name, size_t size)
{
    if (!name || size >= MAX_NAME_BYTES || strlen(name) != size || strchr(name, '\n'))
        machine_refuse(machine, "a global has an impossible name");
    machine_reuse(machine, size);
    return name;
}

static const char *read_name(Machine *machine)
{
    size_t size;
    const char *name = cursor_line(machine->input, machine->arena, &size);
    return checked_name(machine, name, size);
}

static const char *pop_name(Machine *machine)
{
    const Object *name = machine_pop(machine);
    return checked_name(machine, object_text(name), object_text(name) ? name->size : 0);
}

static Object *read_global(Machine *machine)
{
    const char *module = read_name(machine);
    return object_global(machine->arena, module, read_name(machine));
}

static Object *pop_global(Machine *machine)
{
    const char *name = pop_name(machine);
    return object_global(machine->arena, pop_name(machine), name);
}

/* ---- Containers ---- */

/* Python takes equal bytes, big integers and globals for one key, so they become one object here. */
static Object *first_equal_key(Machine *machine, Object *key)
{
    bool is_global = key->kind == OBJECT_GLOBAL;
    if (!is_global && (!object_has_bytes(key) || key->kind == OBJECT_BYTEARRAY))
        return key;
    const char *content =
        is_global ? arena_printf(machine->arena, "%s\n%s", key->module, key->name) : key->bytes;
    size_t size = is_global ? strlen(content) : key->size;
    machine_reuse(machine, size);
    if (object_is_found_by_value(key))
        return key;
    void **first = map_place(machine->scratch, &machine->keys[key->kind], content, size);
    return *first ? *first : (*first = key);
}

static void put_member(Machine *machine, Object *mapping, Object *key, Object *value)
{
    object_put(machine->arena, mapping, first_equal_key(machine, key), value);
}

static Object *fill(Machine *machine, Object *container, ObjectKind kind, Operands operands)
{
    if (container->kind != kind && (container->kind != OBJECT_INSTANCE || kind == OBJECT_SET))
        machine_refuse(machine, "items are added to something that holds none");
    if (!operands.count)
        return container;
    if (kind != OBJECT_DICT) {
        RESERVE(machine->arena, container->items, operands.count);
        for (size_t i = 0; i < operands.count; i++)
            object_append(machine->arena, container, operands.items[i]);
        return container;
    }
    if (operands.count % 2)
        machine_refuse(machine, "a key has no value");
    RESERVE(machine->arena, container->members, operands.count / 2);
    for (size_t i = 0; i < operands.count; i += 2)
        put_member(machine, container, operands.items[i], operands.items[i + 1]);
    return container;
}

static Object *collect(Machine *machine, ObjectKind kind, Operands operands)
{
    return fill(machine, object_container(machine->arena, kind), kind, operands);
}

static Object *make_tuple(Machine *machine, Operands operands)
{
    if (!machine->shares)
        return collect(machine, OBJECT_TUPLE, operands);
    const void *key = operands.count ? (const void *)operands.items : "";
    void **shared = map_place(machine->scratch, &machine->tuples, key, operands.count * sizeof(Object *));
    return *shared ? *shared : (*shared = collect(machine, OBJECT_TUPLE, operands));
}

static void extend_top(Machine *machine, ObjectKind kind, Operands operands)
{
    fill(machine, machine_top(machine), kind, operands);
}

/* ---- Instances ---- */

static Object *pop_tuple(Machine *machine)
{
    Object *tuple = machine_pop(machine);
    if (tuple->kind != OBJECT_TUPLE)
        machine_refuse(machine, "a call's arguments are not a tuple");
    return tuple;
}

/* Python 2 passes an OrderedDict its members as a list of pairs. */
static void unpack_pairs(Machine *machine, Object *call)
{
    const Object *pairs = object_at(call->arguments, 0);
    if (call->arguments->items.count != 1 || !object_is_sequence(pairs))
        return;
    machine_reuse(machine, pairs->items.count * sizeof(Object));
    call->arguments = object_container(machine->arena, OBJECT_TUPLE);
    for (size_t i = 0; i < pairs->items.count; i++) {
        const Object *pair = pairs->items.items[i];
        if (!object_is_sequence(pair) || pair->items.count != 2)
            machine_refuse(machine, "an OrderedDict is made of something other than pairs");
        put_member(machine, call, pair->items.items[0], pair->items.items[1]);
    }
}

static Object *result_of(Machine *machine, Object *callable, Object *arguments)
{
    Object *result = tensor_from_call(machine->arena, callable, arguments, machine->input->name);
    if (object_is_global(callable, "collections", "OrderedDict"))
        unpack_pairs(machine, result);
    return result;
}

static Object *reduce(Machine *machine)
{
    Object *arguments = pop_tuple(machine);
    Object *callable = machine_pop(machine);
    if (!machine->shares || !object_is_global(callable, "torch", "Size"))
        return result_of(machine, callable, arguments);
    void **shared = map_place(machine->scratch, &machine->sizes, (void *)&arguments, sizeof(Object *));
    return *shared ? *shared : (*shared = result_of(machine, callable, arguments));
}

static Object *new_instance(Machine *machine, Object *keywords)
{
    Object *arguments = pop_tuple(machine);
    Object *instance = object_call(machine->arena, machine_pop(machine), arguments);
    instance->keywords = keywords;
    instance->is_new = true;
    return instance;
}

/* An instance of one of Python 2's classic classes, whose __init__ runs only if there are arguments. */
static Object *classic_instance(Machine *machine)
{
    Operands operands = machine_pop_marked(machine);
    if (!operands.count)
        machine_refuse(machine, "an instance has no class");
    Object *arguments = collect(machine, OBJECT_TUPLE, (Operands){operands.items + 1, operands.count - 1});
    if (arguments->items.count)
        return result_of(machine, operands.items[0], arguments);
    Object *instance = object_call(machine->arena, operands.items[0], arguments);
    instance->is_new = true;
    return instance;
}

static void build(Machine *machine, Object *state, Object *setter)
{
    Object *instance = machine_top(machine);
    if (instance->kind != OBJECT_INSTANCE)
        machine_refuse(machine, "state is given to something that takes none");
    if (instance->state && (instance->state != state || instance->setter != setter))
        machine_refuse(machine, "an instance is given two states");
    instance->state = state;
    instance->setter = setter;
}

/* A call whose result is dropped at once is made for its effect: setter(instance, state). */
static void drop(Machine *machine, bool after_call)
{
    if (!machine_depth(machine)) {
        machine_pop_marked(machine);
        return;
    }
    const Object *call = machine_pop(machine);
    if (after_call && call->kind == OBJECT_INSTANCE && call->arguments->items.count == 2 &&
        machine_depth(machine) && object_at(call->arguments, 0) == machine_top(machine) &&
        machine_top(machine)->kind == OBJECT_INSTANCE)
        build(machine, object_at(call->arguments, 1), call->callable);
}

/* ---- Opcodes ---- */

/* The object that `opcode` pushes; NULL if it is not one of those that push. */
static Object *produce(Machine *machine, Opcode opcode)
{
    Arena *arena = machine->arena;
    Cursor *input = machine->input;
    /* clang-format off */
    switch (opcode) {
    case OP_NONE:             return object_none(arena);
    case OP_NEWTRUE:          return object_bool(arena, true);
    case OP_NEWFALSE:         return object_bool(arena, false);
    case OP_BININT1:          return make_int(machine, (int64_t)cursor_number(input, 1));
    case OP_BININT2:          return make_int(machine, (int64_t)cursor_number(input, 2));
    case OP_BININT:           return make_int(machine, (int32_t)cursor_number(input, 4));
    case OP_INT:              return read_decimal(machine);
    case OP_LONG1:            return read_long(machine, 1);
    case OP_LONG4:            return read_long(machine, 4);
    case OP_BINFLOAT:         return read_float(machine);
    case OP_SHORT_BINUNICODE: return read_bytes(machine, OBJECT_STRING, 1);
    case OP_BINUNICODE:       return read_bytes(machine, OBJECT_STRING, 4);
    case OP_BINUNICODE8:      return read_bytes(machine, OBJECT_STRING, 8);
    case OP_SHORT_BINSTRING:  return read_bytes(machine, OBJECT_OLD_STRING, 1);
    case OP_BINSTRING:        return read_bytes(machine, OBJECT_OLD_STRING, 4);
    case OP_SHORT_BINBYTES:   return read_bytes(machine, OBJECT_BYTES, 1);
    case OP_BINBYTES:         return read_bytes(machine, OBJECT_BYTES, 4);
    case OP_BINBYTES8:        return read_bytes(machine, OBJECT_BYTES, 8);
    case OP_BYTEARRAY8:       return read_bytes(machine, OBJECT_BYTEARRAY, 8);
    case OP_GLOBAL:           return read_global(machine);
    case OP_STACK_GLOBAL:     return pop_global(machine);
    case OP_EXT1:             return read_extension(machine, 1);
    case OP_EXT2:             return read_extension(machine, 2);
    case OP_EXT4:             return read_extension(machine, 4);
    case OP_EMPTY_TUPLE:      return make_tuple(machine, (Operands){0});
    case OP_EMPTY_LIST:       return object_container(arena, OBJECT_LIST);
    case OP_EMPTY_SET:        return object_container(arena, OBJECT_SET);
    case OP_EMPTY_DICT:       return object_container(arena, OBJECT_DICT);
    case OP_TUPLE1:           return make_tuple(machine, machine_pop_many(machine, 1));
    case OP_TUPLE2:           return make_tuple(machine, machine_pop_many(machine, 2));
    case OP_TUPLE3:           return make_tuple(machine, machine_pop_many(machine, 3));
    case OP_TUPLE:            return make_tuple(machine, machine_pop_marked(machine));
    case OP_LIST:             return collect(machine, OBJECT_LIST, machine_pop_marked(machine));
    case OP_FROZENSET:        return collect(machine, OBJECT_FROZENSET, machine_pop_marked(machine));
    case OP_DICT:             return collect(machine, OBJECT_DICT, machine_pop_marked(machine));
    case OP_REDUCE:           return reduce(machine);
    case OP_NEWOBJ:           return new_instance(machine, NULL);
    case OP_NEWOBJ_EX:        return new_instance(machine, machine_pop(machine));
    case OP_OBJ:              return classic_instance(machine);
    case OP_DUP:              return machine_top(machine);
    case OP_BINGET:           return machine_recall(machine, cursor_number(input, 1));
    case OP_LONG_BINGET:      return machine_recall(machine, cursor_number(input, 4));
    default:                  return NULL;
    }
    /* clang-format on */
}

static void perform(Machine *machine, Opcode opcode, Opcode previous)
{
    Cursor *input = machine->input;
    /* clang-format off */
    switch (opcode) {
    case OP_MARK:        machine_mark(machine); break;
    case OP_POP:         drop(machine, previous == OP_REDUCE); break;
    case OP_POP_MARK:    machine_pop_marked(machine); break;
    case OP_BINPUT:      machine_memoize(machine, cursor_number(input, 1)); break;
    case OP_LONG_BINPUT: machine_memoize(machine, cursor_number(input, 4)); break;
    case OP_MEMOIZE:     machine_memoize(machine, machine->memoized); break;
    case OP_APPEND:      extend_top(machine, OBJECT_LIST, machine_pop_many(machine, 1)); break;
    case OP_APPENDS:     extend_top(machine, OBJECT_LIST, machine_pop_marked(machine)); break;
    case OP_ADDITEMS:    extend_top(machine, OBJECT_SET, machine_pop_marked(machine)); break;
    case OP_SETITEM:     extend_top(machine, OBJECT_DICT, machine_pop_many(machine, 2)); break;
    case OP_SETITEMS:    extend_top(machine, OBJECT_DICT, machine_pop_marked(machine)); break;
    case OP_BUILD:       build(machine, machine_pop(machine), NULL); break;
    case OP_FRAME:       cursor_take(input, 8); break;
    /* clang-format on */
    case OP_NEXT_BUFFER:
    case OP_READONLY_BUFFER:
        refuse("%s refers to out-of-band buffers, which no file holds; save it with torch.save", input->name);
    default:
        machine_refuse(machine, "an opcode is unknown");
    }
}

static int read_protocol(Cursor *input)
{
    int protocol = cursor_number(input, 1) == OP_PROTO ? (int)cursor_number(input, 1) : 0;
    if (protocol < OLDEST_PROTOCOL || protocol > NEWEST_PROTOCOL)
        refuse("%s holds no pickle of protocol %d to %d; copy it again, or save it with pickle_protocol=2",
               input->name, OLDEST_PROTOCOL, NEWEST_PROTOCOL);
    return protocol;
}

static Object *run(Machine machine, Resolver resolve, void *context)
{
    for (Opcode opcode, previous = OP_PROTO; (opcode = cursor_number(machine.input, 1)) != OP_STOP;
         previous = opcode) {
        Object *object = opcode == OP_BINPERSID && resolve ? resolve(context, machine_pop(&machine))
                                                           : produce(&machine, opcode);
        if (object)
            machine_push(&machine, object);
        else if (opcode == OP_BINPERSID)
            machine_refuse(&machine, "a persistent id refers to something outside the file");
        else
            perform(&machine, opcode, previous);
    }
    return machine_pop(&machine);
}

Graph pickle_parse(Arena *arena, Cursor *input, Resolver resolve, void *context, Interner *interner)
{
    int protocol = read_protocol(input);
    Arena *scratch = arena_child(arena);
    Machine machine = {.arena = scratch, .scratch = scratch, .input = input, .max_pushed = MAX_OBJECTS};
    /* Most of what was built only spelled out tensors, and need not last as long as they do. */
    Object *root = object_detach(arena, run(machine, resolve, context), interner);
    if (!root)
        refuse_over_limit(input->name, MAX_NESTING, "levels of nested objects");
    arena_clear(scratch);
    return (Graph){root, protocol};
}

const Object *pickle_glance(Arena *arena, Cursor *input)
{
    read_protocol(input);
    Machine machine = {arena, arena_child(arena), input, .max_pushed = MAX_GLANCED_OBJECTS, .shares = true};
    const Object *root = run(machine, NULL, NULL);
    arena_clear(machine.scratch);
    return root;
}

Graph pickle_read(Arena *arena, const char *bytes, size_t size, const char *name)
{
    Cursor input = cursor_from_memory(bytes, size, name);
    return pickle_parse(arena, &input, NULL, NULL, NULL);
}

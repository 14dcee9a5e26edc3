/* Writes a graph in the order that Python would, from a stack of steps rather than by recursion.
 *
 * An object is made, memoized, and then filled. A cycle through what fills it ends at the memo. A cycle
 * through what makes it (a tuple's items, a call's arguments) meets the object before it exists, and makes it
 * there; the outer attempt then drops its own result for the memo's.
 */
#include "reshard/format/limits.h"
#include "reshard/format/pickle/emitter.h"
#include "reshard/format/tensor.h"

typedef enum {
    STEP_OPCODE,
    STEP_OBJECT,
    STEP_MADE, /* the object is on the unpickler's stack */
    STEP_TENSOR_ARGUMENTS,
} StepKind;

typedef struct {
    StepKind kind;
    Opcode opcode;
    const Object *object;
} Step;

typedef struct {
    Emitter out;
    VECTOR(Step) steps; /* the next one last */
    size_t remade;
} Pickler;

static void then(Pickler *pickler, StepKind kind, const Object *object)
{
    PUSH(pickler->out.arena, pickler->steps, (Step){.kind = kind, .object = object});
}

static void then_opcode(Pickler *pickler, Opcode opcode)
{
    PUSH(pickler->out.arena, pickler->steps, (Step){.kind = STEP_OPCODE, .opcode = opcode});
}

static void then_items(Pickler *pickler, const Object *object, Opcode closing)
{
    then_opcode(pickler, OP_MARK);
    for (size_t i = 0; i < object->items.count; i++)
        then(pickler, STEP_OBJECT, object->items.items[i]);
    then_opcode(pickler, closing);
}

static void make_subclass(Pickler *pickler, const Object *call)
{
    const Object *tensor = object_at(call->arguments, SUBCLASS_TENSOR);
    emit_scalar(&pickler->out, call->callable);
    emit_opcode(&pickler->out, OP_MARK);
    emit_tensor_function(&pickler->out, tensor->tensor);
    then(pickler, STEP_OBJECT, object_at(call->arguments, SUBCLASS_TYPE));
    then(pickler, STEP_TENSOR_ARGUMENTS, tensor);
    then(pickler, STEP_OBJECT, object_at(call->arguments, SUBCLASS_STATE));
    then_opcode(pickler, OP_TUPLE);
    then_opcode(pickler, OP_REDUCE);
}

static void make_instance(Pickler *pickler, const Object *call)
{
    if (tensor_is_subclass(call) && object_at(call->arguments, SUBCLASS_TENSOR)->kind == OBJECT_TENSOR) {
        make_subclass(pickler, call);
        return;
    }
    then(pickler, STEP_OBJECT, call->callable);
    then(pickler, STEP_OBJECT, call->arguments);
    if (call->keywords)
        then(pickler, STEP_OBJECT, call->keywords);
    then_opcode(pickler, call->keywords ? OP_NEWOBJ_EX : call->is_new ? OP_NEWOBJ : OP_REDUCE);
}

static void make(Pickler *pickler, const Object *object)
{
    switch (object->kind) {
    case OBJECT_TUPLE:
    case OBJECT_FROZENSET:
        then_items(pickler, object, object->kind == OBJECT_TUPLE ? OP_TUPLE : OP_FROZENSET);
        break;
    case OBJECT_INSTANCE:
        make_instance(pickler, object);
        break;
    case OBJECT_TENSOR:
        emit_tensor_function(&pickler->out, object->tensor);
        then(pickler, STEP_TENSOR_ARGUMENTS, object);
        then_opcode(pickler, OP_REDUCE);
        break;
    case OBJECT_LIST:
        then_opcode(pickler, OP_EMPTY_LIST);
        break;
    case OBJECT_SET:
        then_opcode(pickler, OP_EMPTY_SET);
        break;
    default:
        then_opcode(pickler, OP_EMPTY_DICT);
    }
    then(pickler, STEP_MADE, object);
}

static void fill(Pickler *pickler, const Object *object)
{
    if (object->kind == OBJECT_TUPLE || object->kind == OBJECT_FROZENSET || object->kind == OBJECT_TENSOR)
        return;
    if (object->items.count)
        then_items(pickler, object, object->kind == OBJECT_SET ? OP_ADDITEMS : OP_APPENDS);
    if (object->members.count) {
        then_opcode(pickler, OP_MARK);
        for (size_t i = 0; i < object->members.count; i++) {
            then(pickler, STEP_OBJECT, object->members.items[i].key);
            then(pickler, STEP_OBJECT, object->members.items[i].value);
        }
        then_opcode(pickler, OP_SETITEMS);
    }
    if (object->setter) {
        then(pickler, STEP_OBJECT, object->setter);
        then(pickler, STEP_OBJECT, object);
        then(pickler, STEP_OBJECT, object->state);
        then_opcode(pickler, OP_TUPLE2);
        then_opcode(pickler, OP_REDUCE);
        then_opcode(pickler, OP_POP);
    } else if (object->state) {
        then(pickler, STEP_OBJECT, object->state);
        then_opcode(pickler, OP_BUILD);
    }
}

static void enter(Pickler *pickler, const Object *object)
{
    if (!object || (!object_is_container(object) && object->kind != OBJECT_TENSOR)) {
        emit_scalar(&pickler->out, object);
        return;
    }
    if (object->kind == OBJECT_TUPLE && !object->items.count) {
        emit_opcode(&pickler->out, OP_EMPTY_TUPLE);
        return;
    }
    MemoSlot *slot = memo_slot_of(&pickler->out, object);
    if (slot->filled) {
        emit_get(&pickler->out, slot);
        return;
    }
    size_t planned = pickler->steps.count;
    make(pickler, object);
    if (slot->entered)
        pickler->remade += pickler->steps.count - planned;
    if (pickler->remade > MAX_REMADE)
        refuse("the checkpoint has too many cycles through tuples to be written; save it again without them");
    slot->entered = true;
}

static void finish(Pickler *pickler, const Object *object)
{
    MemoSlot *slot = memo_slot_of(&pickler->out, object);
    if (slot->filled) {
        emit_opcode(&pickler->out, OP_POP);
        emit_get(&pickler->out, slot);
    } else {
        emit_put(&pickler->out, slot);
        fill(pickler, object);
    }
}

static void take_step(Pickler *pickler, Step step)
{
    switch (step.kind) {
    case STEP_OPCODE:
        emit_opcode(&pickler->out, step.opcode);
        break;
    case STEP_OBJECT:
        enter(pickler, step.object);
        break;
    case STEP_MADE:
        finish(pickler, step.object);
        break;
    case STEP_TENSOR_ARGUMENTS:
        emit_tensor_arguments(&pickler->out, step.object->tensor);
        if (step.object->tensor->flags)
            then(pickler, STEP_OBJECT, step.object->tensor->flags);
        then_opcode(pickler, OP_TUPLE);
        break;
    }
}

/* A step plans its successors first to last; the stack wants them last to first. */
static void reverse(Step *steps, size_t count)
{
    for (size_t i = 0; i < count / 2; i++) {
        Step early = steps[i];
        steps[i] = steps[count - 1 - i];
        steps[count - 1 - i] = early;
    }
}

Pickle pickle_write(Arena *arena, Graph graph)
{
    Pickler pickler = {.out.arena = arena};
    int protocol = graph.protocol > OLDEST_PROTOCOL ? graph.protocol : OLDEST_PROTOCOL;
    emit_counted(&pickler.out, OP_PROTO, (uint64_t)protocol, 1);
    then(&pickler, STEP_OBJECT, graph.root);
    while (pickler.steps.count) {
        size_t later = --pickler.steps.count;
        take_step(&pickler, pickler.steps.items[later]);
        reverse(pickler.steps.items + later, pickler.steps.count - later);
    }
    emit_opcode(&pickler.out, OP_STOP);
    return pickler.out.pickle;
}

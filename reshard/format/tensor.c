#include "reshard/format/tensor.h"

#include <inttypes.h>

#include "reshard/format/diagnose.h"

enum { STORAGE, OFFSET, SIZE, STRIDE, REQUIRES_GRAD, HOOKS, DTYPE };
enum { PARAMETER_TENSOR, PARAMETER_REQUIRES_GRAD };

/* A Parameter around a subclass is as deep as torch goes. */
enum { MAX_WRAPPERS = 4 };

static bool calls(const Object *object, const char *module, const char *name)
{
    return object && object->kind == OBJECT_INSTANCE && !object->is_new &&
           object_is_global(object->callable, module, name);
}

static bool is_parameter(const Object *object)
{
    return (calls(object, "torch._utils", "_rebuild_parameter") ||
            calls(object, "torch._utils", "_rebuild_parameter_with_state")) &&
           object->arguments->items.count > PARAMETER_REQUIRES_GRAD;
}

bool tensor_is_subclass(const Object *object)
{
    return (calls(object, "torch._tensor", "_rebuild_from_type_v2") ||
            calls(object, "torch._tensor", "_rebuild_from_type") ||
            calls(object, "torch.tensor", "_rebuild_from_type")) &&
           object->arguments->items.count == SUBCLASS_ARGUMENTS;
}

static Object *wrapped_by(const Object *object)
{
    if (is_parameter(object))
        return object_at(object->arguments, PARAMETER_TENSOR);
    return tensor_is_subclass(object) ? object_at(object->arguments, SUBCLASS_TENSOR) : NULL;
}

Tensor *object_as_tensor(const Object *object)
{
    for (int depth = 0; object && depth <= MAX_WRAPPERS; depth++, object = wrapped_by(object))
        if (object->kind == OBJECT_TENSOR)
            return object->tensor;
    return NULL;
}

bool object_is_exotic_tensor(const Object *object)
{
    if (!object || object->kind != OBJECT_INSTANCE || object->callable->kind != OBJECT_GLOBAL)
        return false;
    return !strncmp(object->callable->module, "torch.", strlen("torch.")) &&
           !strncmp(object->callable->name, "_rebuild_", strlen("_rebuild_")) && !object_as_tensor(object);
}

static void set_geometry(Arena *arena, Tensor *tensor, const Shape *shape, const Shape *strides)
{
    tensor->shape = arena_copy(arena, shape, sizeof *shape);
    tensor->stride = arena_copy(arena, strides->size, (size_t)shape->axes * sizeof *tensor->stride);
}

void object_refill(Arena *arena, Object *object, Object *storage, const Shape *shape)
{
    static const Object no = {.kind = OBJECT_BOOL};
    Tensor *tensor = object_as_tensor(object);
    if (!tensor)
        refuse("the checkpoint holds something else where a tensor belongs");
    if ((uint64_t)shape_elements(shape) * storage->dtype->size > recipe_size(storage->data))
        refuse("internal error: a tensor is larger than the storage made for it");

    tensor->dtype = storage->dtype;
    tensor->offset = 0;
    tensor->storage = storage;
    Shape strides = {.axes = shape->axes};
    for (int64_t axis = shape->axes - 1, stride = 1; axis >= 0; axis--) {
        strides.size[axis] = stride;
        stride *= shape->size[axis] ? shape->size[axis] : 1;
    }
    set_geometry(arena, tensor, shape, &strides);

    if (tensor->dtype->floating || !strncmp(tensor->dtype->name, "complex", strlen("complex")))
        return;
    tensor->requires_grad = false;
    for (; object; object = wrapped_by(object))
        if (is_parameter(object))
            object->arguments->items.items[PARAMETER_REQUIRES_GRAD] = (Object *)&no;
}

static bool lies_within_storage(const Tensor *tensor)
{
    if (!shape_elements(tensor->shape))
        return true;
    int64_t last = tensor->offset;
    for (int64_t axis = 0; axis < tensor->shape->axes; axis++) {
        int64_t span;
        if (__builtin_mul_overflow(tensor->shape->size[axis] - 1, tensor->stride[axis], &span) ||
            __builtin_add_overflow(last, span, &last))
            return false;
    }
    return (uint64_t)last < recipe_size(tensor->storage->data) / tensor->dtype->size;
}

bool shape_is_possible(const Shape *shape)
{
    double product = 1;
    for (int64_t axis = 0; axis < shape->axes; axis++)
        product *= shape->size[axis] ? (double)shape->size[axis] : 1;
    return product < 0x1p52;
}

static void read_geometry(Arena *arena, Tensor *tensor, const Object *arguments, const char *name)
{
    Shape shape, strides;
    if (!object_integer(object_at(arguments, OFFSET), &tensor->offset) || tensor->offset < 0 ||
        !object_shape(object_at(arguments, SIZE), &shape) || !shape_is_possible(&shape) ||
        !object_shape(object_at(arguments, STRIDE), &strides) || strides.axes != shape.axes)
        refuse_damaged(name, "a tensor has an impossible shape, stride or offset");
    set_geometry(arena, tensor, &shape, &strides);
    if (!lies_within_storage(tensor))
        refuse_damaged(name, "a %s tensor of shape %s reaches past the %" PRIu64 " bytes of its storage",
                       tensor->dtype->name, shape_text(arena, tensor->shape),
                       recipe_size(tensor->storage->data));
}

static int rebuild_version(const Object *callable)
{
    static const char *const names[] = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"};
    for (int i = 0; i < (int)COUNT_OF(names); i++)
        if (object_is_global(callable, "torch._utils", names[i]))
            return i + 1;
    return 0;
}

static const DType *dtype_of_global(const Object *global)
{
    bool is_torch = global->kind == OBJECT_GLOBAL && !strcmp(global->module, "torch");
    return is_torch ? dtype_named(global->name) : NULL;
}

/* NULL if the call is no tensor, or one with more axes, arguments or a newer type than a Tensor can hold. */
static Object *plain_tensor(Arena *arena, const Object *callable, const Object *arguments, const char *name)
{
    static const size_t needed[] = {[1] = STRIDE + 1, [2] = HOOKS + 1, [3] = DTYPE + 1};
    int version = rebuild_version(callable);
    if (!version || arguments->kind != OBJECT_TUPLE || arguments->items.count < needed[version] ||
        arguments->items.count > needed[version] + (version > 1))
        return NULL;
    Object *storage = object_at(arguments, STORAGE);
    const Object *size = object_at(arguments, SIZE);
    if (storage->kind != OBJECT_STORAGE || (object_is_sequence(size) && size->items.count > MAX_AXES))
        return NULL;

    Tensor tensor = {.dtype = storage->untyped ? UINT8 : storage->dtype, .storage = storage};
    if (version == 3)
        tensor.dtype = dtype_of_global(object_at(arguments, DTYPE));
    if (!tensor.dtype)
        return NULL;
    if (storage->untyped && recipe_size(storage->data) % tensor.dtype->size == 0)
        storage->dtype = tensor.dtype;
    read_geometry(arena, &tensor, arguments, name);

    int64_t requires_grad;
    tensor.requires_grad =
        object_integer(object_at(arguments, REQUIRES_GRAD), &requires_grad) && requires_grad;
    Object *flags = object_at(arguments, (int64_t)needed[version]);
    tensor.flags = object_is_none(flags) ? NULL : flags;

    Object *object = object_tensor(arena, storage, &(Shape){.axes = 1});
    *object->tensor = tensor;
    return object;
}

Object *tensor_from_call(Arena *arena, Object *callable, Object *arguments, const char *name)
{
    Object *tensor = plain_tensor(arena, callable, arguments, name);
    if (tensor)
        return tensor;
    Object *call = object_call(arena, callable, arguments);
    if (!tensor_is_subclass(call))
        return call;
    tensor = plain_tensor(arena, object_at(arguments, SUBCLASS_FUNCTION),
                          object_at(arguments, SUBCLASS_TENSOR), name);
    if (tensor) {
        call->arguments = object_container(arena, OBJECT_TUPLE);
        for (int i = 0; i < SUBCLASS_ARGUMENTS; i++)
            object_append(arena, call->arguments, i == SUBCLASS_TENSOR ? tensor : object_at(arguments, i));
    }
    return call;
}

#include "reshard/format/dtensor/dtensor.h"

#include <sys/param.h>

#include "reshard/format/diagnose.h"
#include "reshard/format/tensor.h"

enum { WHOLE_DTYPE = 1, WHOLE_SHAPE = 2, WHOLE_DEVICE = 6 }; /* of _rebuild_wrapper_subclass() */
enum { META_DTYPE = 2 };                                     /* of TensorMeta() */
enum { ORDER_MESH_AXES = 1 };                                /* of ShardOrderEntry() */

static bool is_subclass_named(const Object *object, const char *name)
{
    const Object *class = tensor_is_subclass(object) ? object_at(object->arguments, SUBCLASS_TYPE) : NULL;
    return class && class->kind == OBJECT_GLOBAL && !strcmp(class->name, name);
}

bool object_is_dtensor(const Object *object)
{
    return is_subclass_named(object, "DTensor");
}

bool object_is_sharded_tensor(const Object *object)
{
    return is_subclass_named(object, "ShardedTensor") || object_is_instance(object, "ShardedTensor");
}

/* NULL if the object is no instance. */
static Object *arguments_of(const Object *object)
{
    return object && object->kind == OBJECT_INSTANCE ? object->arguments : NULL;
}

/* The state is a dict, or a pair of the __dict__ and the slots. */
static Object *attribute(const Object *object, const char *name)
{
    const Object *state = object_at(object->arguments, SUBCLASS_STATE);
    return object_get(object_is_sequence(state) ? object_at(state, 1) : state, name);
}

Object *dtensor_mesh(const Object *object)
{
    return object_get(attribute(object, "_spec"), "mesh");
}

Shape dtensor_box(const DTensor *dtensor, int64_t start[MAX_AXES])
{
    Shape shape = dtensor->shape;
    memset(start, 0, MAX_AXES * sizeof *start);
    for (int64_t axis = 0; axis < dtensor->mesh.sizes.axes; axis++) {
        int64_t cut = dtensor->cuts[axis];
        if (cut == REPLICATED)
            continue;
        int64_t ranks = dtensor->mesh.sizes.size[axis];
        int64_t full = (shape.size[cut] + ranks - 1) / ranks;
        int64_t skipped = MIN(full * mesh_coordinate(&dtensor->mesh, axis), shape.size[cut]);
        start[cut] += skipped;
        shape.size[cut] = MIN(full, shape.size[cut] - skipped);
    }
    return shape;
}

/* ---- Reading ---- */

_Noreturn static void refuse_placement(const char *placement, const char *name, const char *file)
{
    refuse("%s of %s is placed as %s, so a rank's piece is no plain range of it; save the state with "
           "torch.distributed.checkpoint, or redistribute it to Shard and Replicate first",
           name, file, placement);
}

static int64_t read_placement(const Object *placement, int64_t axes, const char *name, const char *file)
{
    if (object_is_instance(placement, "Replicate"))
        return REPLICATED;
    if (!object_is_instance(placement, "Shard") && arguments_of(placement) &&
        placement->callable->kind == OBJECT_GLOBAL)
        refuse_placement(placement->callable->name, name, file);
    int64_t cut;
    if (!object_is_instance(placement, "Shard") || !object_integer(object_get(placement, "dim"), &cut) ||
        cut < -axes || cut >= axes)
        refuse_damaged(file, "the DTensor %s has a placement that names none of its axes", name);
    return cut < 0 ? cut + axes : cut;
}

/* Mesh axes that shard the same axis of the tensor do so from left to right, unless shard_order differs. */
static bool shards_in_order(const Object *spec)
{
    const Object *entry;
    for (int64_t i = 0; (entry = object_at(object_get(spec, "shard_order"), i)); i++) {
        Shape order;
        if (!object_shape(object_at(arguments_of(entry), ORDER_MESH_AXES), &order))
            return false;
        for (int64_t step = 1; step < order.axes; step++)
            if (order.size[step] < order.size[step - 1])
                return false;
    }
    return true;
}

/* Releases of torch disagree on the shape of an empty piece. */
static void check_piece(Arena *arena, const DTensor *dtensor, const char *name, const char *file)
{
    int64_t start[MAX_AXES];
    Shape expected = dtensor_box(dtensor, start);
    const Shape *stored = dtensor->piece->shape;
    if (!shape_equal(stored, &expected) && (shape_elements(stored) || shape_elements(&expected)))
        refuse("%s of %s has a piece of shape %s, where its placements give %s of %s; restore the file, or "
               "save the state with torch.distributed.checkpoint",
               name, file, shape_text(arena, stored), shape_text(arena, &expected),
               shape_text(arena, &dtensor->shape));
}

DTensor dtensor_read(Arena *arena, const Object *object, const char *name, const char *file)
{
    const Object *whole = object_at(object->arguments, SUBCLASS_TENSOR);
    const Object *spec = attribute(object, "_spec");
    const Object *placements = object_get(spec, "placements");
    DTensor dtensor = {.piece = object_as_tensor(attribute(object, "_local_tensor"))};
    if (!object_is_sequence(whole) || !object_at(whole, WHOLE_DEVICE) ||
        !object_shape(object_at(whole, WHOLE_SHAPE), &dtensor.shape) || !shape_is_possible(&dtensor.shape) ||
        !mesh_read(dtensor_mesh(object), &dtensor.mesh) || !object_is_sequence(placements) ||
        (int64_t)placements->items.count != dtensor.mesh.sizes.axes)
        refuse("%s of %s is a DTensor whose shape, mesh or placements cannot be read; save the state with "
               "torch.distributed.checkpoint",
               name, file);
    for (int64_t axis = 0; axis < dtensor.mesh.sizes.axes; axis++)
        dtensor.cuts[axis] = read_placement(object_at(placements, axis), dtensor.shape.axes, name, file);
    if (!shards_in_order(spec))
        refuse_placement("Shard with a shard_order of its own", name, file);
    if (!dtensor.piece || dtensor.piece->flags)
        refuse("%s of %s is a DTensor whose piece is not a plain dense tensor, so it cannot be cut; save it "
               "as one",
               name, file);
    check_piece(arena, &dtensor, name, file);
    return dtensor;
}

/* ---- Rewriting ---- */

void dtensor_refill(Arena *arena, Object *object, Object *storage, const Shape *shape)
{
    object_refill(arena, attribute(object, "_local_tensor"), storage, shape);
    Object **whole = object_at(object->arguments, SUBCLASS_TENSOR)->items.items;
    whole[WHOLE_DTYPE] = object_global(arena, "torch", storage->dtype->name);
    Object *meta = arguments_of(object_get(attribute(object, "_spec"), "tensor_meta"));
    if (object_is_sequence(meta) && object_at(meta, META_DTYPE))
        meta->items.items[META_DTYPE] = whole[WHOLE_DTYPE];

    /* The piece loads on the CPU. If the whole claimed to be on a GPU, .to() would never move the piece. */
    Object *device = object_container(arena, OBJECT_TUPLE);
    object_append(arena, device, object_string(arena, "cpu"));
    whole[WHOLE_DEVICE] = object_call(arena, object_global(arena, "torch", "device"), device);
}

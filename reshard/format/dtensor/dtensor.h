/* How torch pickles one rank's piece of a DTensor:
 *
 *   _rebuild_from_type_v2(_rebuild_wrapper_subclass, DTensor,
 *                         (DTensor, dtype, shape, stride, offset, layout, device, requires_grad),
 *                         (None, {"_local_tensor": the piece, "_spec": a DTensorSpec}))
 *
 * The spec has a `mesh`, and in `placements` a Shard or a Replicate for each of the mesh's axes.
 */
#pragma once

#include "reshard/format/dtensor/mesh.h"

enum { REPLICATED = -1 };

typedef struct {
    const Tensor *piece;
    Shape shape; /* of the whole tensor */
    Mesh mesh;
    int64_t cuts[MAX_AXES]; /* by the mesh's axis: the tensor's axis that it shards, or REPLICATED */
} DTensor;

bool object_is_dtensor(const Object *object);

/* DTensor's predecessor, which FSDP1 saves if it has no mesh. */
bool object_is_sharded_tensor(const Object *object);

/* `object` must be a DTensor. Refuses, naming the tensor and its file, unless its piece is one dense box of
 * the whole tensor, of the shape that its placements give. */
DTensor dtensor_read(Arena *arena, const Object *object, const char *name, const char *file);

/* The pickled DeviceMesh, which the DTensors of a file usually share. */
Object *dtensor_mesh(const Object *object);

/* The box that belongs to the rank at mesh.position: returns its shape, and fills in `start`. As in
 * torch.chunk, pieces are rounded up, so the last ones may be short or empty. */
Shape dtensor_box(const DTensor *dtensor, int64_t start[MAX_AXES]);

/* As object_refill(), for a clone of a DTensor that dtensor_read() accepts. The whole tensor takes the
 * storage's type, and moves to the CPU. The mesh is left alone. */
void dtensor_refill(Arena *arena, Object *object, Object *storage, const Shape *shape);

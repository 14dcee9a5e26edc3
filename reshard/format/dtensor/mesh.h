/* How torch pickles a DeviceMesh: the grid of ranks over which a DTensor is spread. Its attributes are
 *
 *   in older releases   mesh, a tensor of ranks in the grid's shape; _flatten_mesh_list
 *   in later ones       _rank_map, a vector of ranks; _flatten_rank_map; _layout, with shape and stride
 *   in the newest       the same, but _layout has axes, each with a shape and a stride
 *   in all              _coordinate_on_dim, the place of the rank that saved it
 */
#pragma once

#include "reshard/format/object.h"

typedef struct {
    Shape sizes;
    int64_t position; /* of one rank, counted row by row */
} Mesh;

/* Returns false if it is no mesh, or if the rank that saved it is not in it. */
bool mesh_read(const Object *pickled, Mesh *mesh);

/* The rank's place along one axis. */
int64_t mesh_coordinate(const Mesh *mesh, int64_t axis);

/* Whether it holds the ranks from 0 on, row by row, and is no part or parent of another mesh. That is what
 * init_device_mesh() makes. Takes time in proportion to the ranks. */
bool mesh_is_plain(const Object *pickled, const Mesh *mesh);

/* Makes a clone of a plain mesh equal to the one that a job would build for `mesh`, which has as many axes.
 * Its hash and the names of its process groups stay. torch compares neither, but FSDP1 communicates through
 * the named groups as it loads, and on a mesh of several axes those differ from rank to rank. */
void mesh_rewrite(Arena *arena, Object *pickled, const Mesh *mesh);

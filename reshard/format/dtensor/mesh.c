#include "reshard/format/dtensor/mesh.h"

#include "reshard/format/tensor.h"

static const char *const rank_lists[] = {"_flatten_rank_map", "_flatten_mesh_list"};

static int64_t row_major_stride(const Shape *sizes, int64_t axis)
{
    int64_t stride = 1;
    while (++axis < sizes->axes)
        stride *= sizes->size[axis];
    return stride;
}

int64_t mesh_coordinate(const Mesh *mesh, int64_t axis)
{
    return mesh->position / row_major_stride(&mesh->sizes, axis) % mesh->sizes.size[axis];
}

/* ---- Reading ---- */

/* One axis's "shape" or "stride": a number, or several if the axis was flattened from several. */
static const Object *layout_entry(const Object *layout, const char *key, int64_t axis)
{
    const Object *axes = object_get(layout, "axes");
    return axes ? object_get(object_at(axes, axis), key) : object_at(object_get(layout, key), axis);
}

/* -1 if it is neither a number nor a tuple of them. */
static int64_t product_of(const Object *entry)
{
    int64_t number;
    Shape factors;
    if (object_integer(entry, &number))
        return number;
    return object_shape(entry, &factors) && shape_is_possible(&factors) ? shape_elements(&factors) : -1;
}

static Shape read_sizes(const Object *pickled)
{
    const Tensor *grid = object_as_tensor(object_get(pickled, "mesh"));
    if (grid)
        return *grid->shape;
    const Object *layout = object_get(pickled, "_layout");
    Shape sizes = {0};
    for (const Object *entry; sizes.axes < MAX_AXES && (entry = layout_entry(layout, "shape", sizes.axes));)
        sizes.size[sizes.axes++] = product_of(entry);
    return sizes;
}

bool mesh_read(const Object *pickled, Mesh *mesh)
{
    Shape place;
    *mesh = (Mesh){.sizes = read_sizes(pickled)};
    if (!object_shape(object_get(pickled, "_coordinate_on_dim"), &place) || !place.axes ||
        place.axes != mesh->sizes.axes)
        return false;
    for (int64_t axis = 0; axis < place.axes; axis++)
        if (place.size[axis] >= mesh->sizes.size[axis])
            return false;
    if (!shape_is_possible(&mesh->sizes))
        return false;
    for (int64_t axis = 0; axis < place.axes; axis++)
        mesh->position += place.size[axis] * row_major_stride(&mesh->sizes, axis);
    return true;
}

static bool counts_up(const Object *list, int64_t count)
{
    int64_t rank = 0;
    for (int64_t item; object_integer(object_at(list, rank), &item) && item == rank;)
        rank++;
    return rank == count && !object_at(list, rank);
}

bool mesh_is_plain(const Object *pickled, const Mesh *mesh)
{
    const Object *layout = object_get(pickled, "_layout");
    for (int64_t axis = 0; layout && axis < mesh->sizes.axes; axis++)
        if (mesh->sizes.size[axis] > 1 &&
            product_of(layout_entry(layout, "stride", axis)) != row_major_stride(&mesh->sizes, axis))
            return false;
    const Object *flattened = object_get(pickled, "_flatten_mapping");
    if (!object_is_none(object_get(pickled, "_root_mesh")) ||
        !object_is_none(object_get(pickled, "_parent_mesh")) ||
        (object_is_mapping(flattened) && flattened->members.count))
        return false;
    for (size_t i = 0; i < COUNT_OF(rank_lists); i++)
        if (counts_up(object_get(pickled, rank_lists[i]), shape_elements(&mesh->sizes)))
            return true;
    return false;
}

/* ---- Rewriting ---- */

static Object *progression(Arena *arena, ObjectKind kind, int64_t first, int64_t step, int64_t count)
{
    Object *numbers = object_container(arena, kind);
    for (int64_t i = 0; i < count; i++)
        object_append(arena, numbers, object_int(arena, first + i * step));
    return numbers;
}

static Object *rank_tensor(Arena *arena, const Shape *shape)
{
    size_t count = (size_t)shape_elements(shape);
    int32_t *ranks = NEW_ARRAY(arena, int32_t, count);
    for (size_t rank = 0; rank < count; rank++)
        ranks[rank] = (int32_t)rank;
    const Recipe *bytes = recipe_literal(arena, ranks, count * sizeof *ranks);
    return object_tensor(arena, object_storage(arena, dtype_named("int32"), bytes), shape);
}

static void set_if_present(Arena *arena, Object *object, const char *key, Object *value)
{
    if (object_get(object, key))
        object_set(arena, object, key, value);
}

static void rewrite_layout(Arena *arena, Object *layout, const Shape *sizes)
{
    Object *shape = object_container(arena, OBJECT_TUPLE);
    Object *strides = object_container(arena, OBJECT_TUPLE);
    for (int64_t axis = 0; axis < sizes->axes; axis++) {
        int64_t size = sizes->size[axis];
        int64_t stride = row_major_stride(sizes, axis);
        object_append(arena, shape, object_int(arena, size));
        object_append(arena, strides, object_int(arena, stride));
        /* An axis of its own is kept in normal form, in which a single rank leaves both tuples empty. */
        Object *own = object_at(object_get(layout, "axes"), axis);
        set_if_present(arena, own, "shape", progression(arena, OBJECT_TUPLE, size, 0, size > 1));
        set_if_present(arena, own, "stride", progression(arena, OBJECT_TUPLE, stride, 0, size > 1));
    }
    set_if_present(arena, layout, "shape", shape);
    set_if_present(arena, layout, "stride", strides);
}

/* Older releases describe each axis's process group as (tag, ranks, name). */
static void rewrite_group(Arena *arena, Object *group, const Mesh *mesh, int64_t axis)
{
    int64_t stride = row_major_stride(&mesh->sizes, axis);
    int64_t first = mesh->position - mesh_coordinate(mesh, axis) * stride;
    if (object_is_sequence(group) && object_is_sequence(object_at(group, 1)))
        group->items.items[1] = progression(arena, OBJECT_LIST, first, stride, mesh->sizes.size[axis]);
}

void mesh_rewrite(Arena *arena, Object *pickled, const Mesh *mesh)
{
    int64_t ranks = shape_elements(&mesh->sizes);
    set_if_present(arena, pickled, "mesh", rank_tensor(arena, &mesh->sizes));
    set_if_present(arena, pickled, "_rank_map", rank_tensor(arena, &(Shape){1, {ranks}}));
    for (size_t i = 0; i < COUNT_OF(rank_lists); i++)
        set_if_present(arena, pickled, rank_lists[i], progression(arena, OBJECT_TUPLE, 0, 1, ranks));
    rewrite_layout(arena, object_get(pickled, "_layout"), &mesh->sizes);

    bool is_list = object_get(pickled, "_coordinate_on_dim")->kind == OBJECT_LIST;
    Object *place = object_container(arena, is_list ? OBJECT_LIST : OBJECT_TUPLE);
    for (int64_t axis = 0; axis < mesh->sizes.axes; axis++) {
        object_append(arena, place, object_int(arena, mesh_coordinate(mesh, axis)));
        rewrite_group(arena, object_at(object_get(pickled, "_dim_group_infos"), axis), mesh, axis);
    }
    object_set(arena, pickled, "_coordinate_on_dim", place);
    set_if_present(arena, pickled, "_rank", object_int(arena, mesh->position));
}

#include "reshard/model/weights.h"

enum { MAX_NEST = 16 };

/* ---- Ties ---- */

/* What two tensors have in common if they are the same elements in the same order. */
typedef struct {
    const Object *storage;
    const DType *dtype;
    int64_t offset;
    Shape shape;
    int64_t stride[MAX_AXES];
} ElementsKey;

/* Most storages hold one entry, so only further ones need an ElementsKey. */
typedef struct Storages {
    Map first;  /* by the address of the storage */
    Map others; /* by ElementsKey */
} Storages;

static ElementsKey elements_key(const Tensor *tensor)
{
    ElementsKey key = {tensor->storage, tensor->dtype, tensor->offset, {.axes = tensor->shape->axes}, {0}};
    for (int64_t axis = 0; axis < tensor->shape->axes; axis++) {
        key.shape.size[axis] = tensor->shape->size[axis];
        key.stride[axis] = tensor->shape->size[axis] > 1 ? tensor->stride[axis] : 0;
    }
    return key;
}

static bool same_elements(const Tensor *tensor, const Object *other)
{
    ElementsKey first = elements_key(tensor);
    ElementsKey second = elements_key(object_as_tensor(other));
    return !memcmp(&first, &second, sizeof first);
}

bool model_uses_storage(const Model *model, const Object *storage)
{
    return model->storages && map_get_at(&model->storages->first, storage);
}

Param *model_entry_of(const Model *model, const Tensor *tensor)
{
    Param *first = model->storages ? map_get_at(&model->storages->first, tensor->storage) : NULL;
    if (!first || same_elements(tensor, first->stored[0]))
        return first;
    ElementsKey key = elements_key(tensor);
    return map_find(&model->storages->others, &key, sizeof key);
}

static void find_tie(Arena *arena, Model *model, Param *param)
{
    const Tensor *tensor = object_as_tensor(param->stored[0]);
    if (!shape_elements(tensor->shape))
        return;
    if (!model->storages)
        model->storages = NEW(arena, Storages);
    Param *earlier = model_entry_of(model, tensor);
    if (earlier) {
        for (int rank = 1; rank < param->ranks; rank++)
            if (!same_elements(object_as_tensor(param->stored[rank]), earlier->stored[rank]))
                return;
        param_tie(arena, param, earlier);
    } else if (model_uses_storage(model, tensor->storage)) {
        ElementsKey key = elements_key(tensor);
        *map_place(arena, &model->storages->others, &key, sizeof key) = param;
    } else {
        map_set_at(arena, &model->storages->first, tensor->storage, param);
    }
}

/* ---- State dicts ---- */

typedef struct {
    Arena *arena;
    Arena *of_model; /* for its params and indexes, but not their tensors */
    Model *model;
    ShardSet *set;
    const char *prefix;
    Member nest[MAX_NEST];
    size_t depth;
} Collector;

static const char *describe(Arena *arena, const Object *object)
{
    const Tensor *tensor = object_as_tensor(object);
    if (!tensor)
        return object ? "not a tensor" : "missing";
    return arena_printf(arena, "%s %s", tensor->dtype->name, shape_text(arena, tensor->shape));
}

_Noreturn static void refuse_mismatch(const Collector *collector, const char *name, const Object *first,
                                      int rank, const Object *other)
{
    refuse("%s is %s in %s but %s in %s; these shards do not belong together, so restore the right file",
           name, describe(collector->arena, first), collector->set->names[0],
           describe(collector->arena, other), collector->set->names[rank]);
}

static void add_entry(Collector *collector, const char *name, const char *key, Object **stored)
{
    Arena *arena = collector->arena;
    int ranks = collector->set->ranks;
    if (*collector->prefix)
        name = arena_printf(arena, "%s%s", collector->prefix, name);
    Param *param = model_add(collector->of_model, collector->model, name, collector->set->names, ranks);
    param->key = key;
    param->stored = stored;
    for (size_t level = 0; level < collector->depth; level++)
        PUSH(arena, param->nest, collector->nest[level]);
    PUSH(collector->of_model, collector->set->params, param);

    const Tensor *first = object_as_tensor(stored[0]);
    param->value.pieces = first ? NEW_ARRAY(arena, const Logical *, (size_t)ranks) : NULL;
    for (int rank = 0; rank < ranks; rank++) {
        const Tensor *tensor = object_as_tensor(stored[rank]);
        if (!tensor != !first)
            refuse_mismatch(collector, name, stored[0], rank, stored[rank]);
        if (first)
            param->value.pieces[rank] = logical_stored(arena, tensor);
    }
    if (first)
        find_tie(collector->of_model, collector->model, param);
}

static const char *join_name(Arena *arena, const char *prefix, const Object *key)
{
    return *prefix ? arena_printf(arena, "%s.%s", prefix, value_text(arena, key)) : value_text(arena, key);
}

static void check_same_keys(const Collector *collector, const char *prefix, Object *const *dicts, int rank)
{
    if (!object_is_mapping(dicts[rank]))
        refuse("%s has no dict of weights where %s has one; these shards do not belong together",
               collector->set->names[rank], collector->set->names[0]);
    FOR_EACH(member, dicts[0]->members)
        if (!object_find(dicts[rank], member->key))
            refuse_mismatch(collector, join_name(collector->arena, prefix, member->key), member->value, rank,
                            NULL);
    FOR_EACH(member, dicts[rank]->members)
        if (!object_find(dicts[0], member->key))
            refuse_mismatch(collector, join_name(collector->arena, prefix, member->key), NULL, rank,
                            member->value);
}

static void add_dict(Collector *collector, const char *prefix, Object *const *dicts)
{
    Arena *arena = collector->arena;
    ShardSet *set = collector->set;
    if (map_get_at(&set->weights, dicts[0]) || collector->depth == MAX_NEST)
        refuse("%s: the dicts of weights repeat or nest too deeply at %s", set->names[0], prefix);
    for (int rank = 0; rank < set->ranks; rank++) {
        check_same_keys(collector, prefix, dicts, rank);
        map_set_at(arena, &set->weights, dicts[rank], set);
    }

    FOR_EACH(member, dicts[0]->members) {
        const char *name = join_name(arena, prefix, member->key);
        if (!object_text(member->key))
            refuse("%s: the key of %s is not a string, so this is no state dict", set->names[0], name);
        Object **stored = NEW_ARRAY(arena, Object *, (size_t)set->ranks);
        for (int rank = 0; rank < set->ranks; rank++)
            stored[rank] = object_find(dicts[rank], member->key);

        if (object_is_mapping(stored[0]) && stored[0]->members.count) {
            collector->nest[collector->depth++] = *member;
            add_dict(collector, name, stored);
            collector->depth--;
        } else {
            add_entry(collector, name, object_text(member->key), stored);
        }
    }
}

static void collect(Collector collector, const char *path)
{
    Arena *arena = collector.arena;
    const ShardSet *set = collector.set;
    Object **dicts = NEW_ARRAY(arena, Object *, (size_t)set->ranks);
    for (int rank = 0; rank < set->ranks; rank++) {
        Object *root = set->shards[rank].graph.root;
        dicts[rank] = path ? object_path(root, path) : root;
    }
    if (!object_is_mapping(dicts[0]))
        refuse("%s holds no dict of weights%s%s; save the model's state_dict()", set->names[0],
               path ? " under " : "", path ? path : "");
    add_dict(&collector, "", dicts);
}

void model_add_weights(Arena *arena, Model *model, ShardSet *set, const char *path, const char *prefix)
{
    collect((Collector){.arena = arena, .of_model = arena, .model = model, .set = set, .prefix = prefix},
            path);
}

Model model_of_weights(Arena *arena, Arena *scratch, ShardSet *set, const char *path)
{
    Model model = {0};
    collect((Collector){.arena = arena, .of_model = scratch, .model = &model, .set = set, .prefix = ""},
            path);
    return model;
}

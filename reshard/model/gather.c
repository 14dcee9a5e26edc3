/* Collecting a model's entries from the state dicts of its shards. */
#include "reshard/model/model.h"

enum { MAX_NEST = 16, MAX_NAME = 1024 };

ViewKey view_key(const Tensor *tensor)
{
    ViewKey key = {tensor->storage, tensor->dtype, tensor->offset, {.axes = tensor->shape.axes}, {0}};
    for (int64_t axis = 0; axis < tensor->shape.axes; axis++) {
        key.shape.size[axis] = tensor->shape.size[axis];
        key.stride[axis] = tensor->shape.size[axis] > 1 ? tensor->stride[axis] : 0;
    }
    return key;
}

bool same_view(const Object *a, const Object *b)
{
    ViewKey first = view_key(object_as_tensor(a));
    ViewKey second = view_key(object_as_tensor(b));
    return !memcmp(&first, &second, sizeof first);
}

ShardSet *shard_set_of(Arena *arena, Object *root, const char *name)
{
    enum { TORCH_PROTOCOL = 2 };
    ShardSet *set = NEW(arena, ShardSet);
    *set = (ShardSet){.shards = NEW(arena, Shard), .names = NEW(arena, const char *), .ranks = 1};
    set->shards[0] = (Shard){.file = name, .document = {root, TORCH_PROTOCOL}};
    set->names[0] = name;
    return set;
}

Param *model_add(Arena *arena, Model *model, const char *name, const char *const *files, int ranks)
{
    const Param *earlier = map_get(&model->by_name, name);
    if (earlier)
        refuse("%s is in both %s and %s; these files do not belong together", name, earlier->files[0],
               files[0]);
    if (strlen(name) > MAX_NAME)
        refuse("%s has a tensor whose name is longer than %d bytes: %.80s...", files[0], MAX_NAME, name);
    Param *param = NEW(arena, Param);
    *param = (Param){.name = name, .key = name, .index = model->params.count, .files = files, .ranks = ranks};
    PUSH(arena, model->params, param);
    map_set(arena, &model->by_name, name, param);
    return param;
}

void param_tie(Arena *arena, Param *alias, Param *owner)
{
    alias->tied = owner->tied ? owner->tied : owner;
    PUSH(arena, alias->tied->aliases, alias);
}

static void find_tie(Arena *arena, Model *model, Param *param)
{
    const Tensor *tensor = object_as_tensor(param->stored[0]);
    if (!shape_elements(&tensor->shape))
        return;
    map_set_at(arena, &model->storages, tensor->storage, param);
    ViewKey key = view_key(tensor);
    Param **first = (Param **)map_place(arena, &model->by_view, &key, sizeof key);
    if (!*first) {
        *first = param;
        return;
    }
    for (int rank = 1; rank < param->ranks; rank++)
        if (!same_view(param->stored[rank], (*first)->stored[rank]))
            return;
    param_tie(arena, param, *first);
}

typedef struct {
    Arena *arena;
    Model *model;
    ShardSet *set;
    const Rename *rename;
    Member nest[MAX_NEST];
    size_t depth;
} Gatherer;

static const char *describe(Arena *arena, const Object *object)
{
    const Tensor *tensor = object_as_tensor(object);
    if (!tensor)
        return object ? "not a tensor" : "missing";
    return arena_printf(arena, "%s %s", tensor->dtype->name, shape_text(arena, &tensor->shape));
}

_Noreturn static void refuse_mismatch(const Gatherer *gatherer, const char *name, const Object *first,
                                      int rank, const Object *other)
{
    refuse("%s is %s in %s but %s in %s; these shards do not belong together, so restore the right file",
           name, describe(gatherer->arena, first), gatherer->set->names[0], describe(gatherer->arena, other),
           gatherer->set->names[rank]);
}

static void gather_entry(Gatherer *gatherer, const char *name, const char *key, Object **stored)
{
    Arena *arena = gatherer->arena;
    int ranks = gatherer->set->ranks;
    if (gatherer->rename)
        name = gatherer->rename->apply(arena, gatherer->rename->context, name);
    Param *param = model_add(arena, gatherer->model, name, gatherer->set->names, ranks);
    param->key = key;
    param->stored = stored;
    for (size_t level = 0; level < gatherer->depth; level++)
        PUSH(arena, param->nest, gatherer->nest[level]);
    PUSH(arena, gatherer->set->params, param);

    const Tensor *first = object_as_tensor(stored[0]);
    param->pieces = first ? NEW_ARRAY(arena, const Logical *, (size_t)ranks) : NULL;
    for (int rank = 0; rank < ranks; rank++) {
        const Tensor *tensor = object_as_tensor(stored[rank]);
        if (!tensor != !first)
            refuse_mismatch(gatherer, name, stored[0], rank, stored[rank]);
        if (first)
            param->pieces[rank] = logical_stored(arena, tensor);
    }
    if (first)
        find_tie(arena, gatherer->model, param);
}

static const char *join_name(Arena *arena, const char *prefix, const Object *key)
{
    return arena_printf(arena, "%s%s%s", prefix, *prefix ? "." : "", value_text(arena, key));
}

static void check_same_keys(const Gatherer *gatherer, const char *prefix, Object *const *dicts, int rank)
{
    if (!object_is_mapping(dicts[rank]))
        refuse("%s has no dict of weights where %s has one; these shards do not belong together",
               gatherer->set->names[rank], gatherer->set->names[0]);
    FOR_EACH(member, dicts[0]->members)
        if (!object_find(dicts[rank], member->key))
            refuse_mismatch(gatherer, join_name(gatherer->arena, prefix, member->key), member->value, rank,
                            NULL);
    FOR_EACH(member, dicts[rank]->members)
        if (!object_find(dicts[0], member->key))
            refuse_mismatch(gatherer, join_name(gatherer->arena, prefix, member->key), NULL, rank,
                            member->value);
}

static void gather_dict(Gatherer *gatherer, const char *prefix, Object *const *dicts)
{
    Arena *arena = gatherer->arena;
    ShardSet *set = gatherer->set;
    if (map_get_at(&set->weights, dicts[0]) || gatherer->depth == MAX_NEST)
        refuse("%s: the dicts of weights repeat or nest too deeply at %s", gatherer->set->names[0], prefix);
    for (int rank = 0; rank < set->ranks; rank++) {
        check_same_keys(gatherer, prefix, dicts, rank);
        map_set_at(arena, &set->weights, dicts[rank], set);
    }

    FOR_EACH(member, dicts[0]->members) {
        const char *name = join_name(arena, prefix, member->key);
        if (!object_text(member->key))
            refuse("%s: the key of %s is not a string, so this is no state dict", gatherer->set->names[0],
                   name);
        Object **stored = NEW_ARRAY(arena, Object *, (size_t)set->ranks);
        for (int rank = 0; rank < set->ranks; rank++)
            stored[rank] = object_find(dicts[rank], member->key);

        if (object_is_mapping(stored[0]) && stored[0]->members.count) {
            gatherer->nest[gatherer->depth++] = *member;
            gather_dict(gatherer, name, stored);
            gatherer->depth--;
        } else {
            gather_entry(gatherer, name, object_text(member->key), stored);
        }
    }
}

void model_gather(Arena *arena, Model *model, ShardSet *set, const char *path, const Rename *rename)
{
    Gatherer gatherer = {.arena = arena, .model = model, .set = set, .rename = rename};
    Object **dicts = NEW_ARRAY(arena, Object *, (size_t)set->ranks);
    for (int rank = 0; rank < set->ranks; rank++) {
        Object *root = set->shards[rank].document.root;
        dicts[rank] = path ? object_path(root, path) : root;
    }
    if (!object_is_mapping(dicts[0]))
        refuse("%s holds no dict of weights%s%s; save the model's state_dict()", set->names[0],
               path ? " under " : "", path ? path : "");
    gather_dict(&gatherer, "", dicts);
}

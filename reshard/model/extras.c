#include "reshard/model/extras.h"

#include "reshard/base/pattern.h"
#include "reshard/model/weights.h"

typedef struct {
    const char *path;
    Object *object;
} Found;

typedef struct {
    Arena *arena;
    const ShardSet *set;
    const Family *family;
    VECTOR(Found) found;
    Map by_path;
} Search;

static bool visit(void *context, Object *object, const char *path)
{
    Search *search = context;
    if (map_get_at(&search->set->weights, object) || strings_contain(&search->family->optimizer_keys, path))
        return false;
    if (object->kind != OBJECT_TENSOR && object->kind != OBJECT_STORAGE)
        return true;
    if (pattern_match_any(&search->family->private_state, path, NULL))
        return false;

    /* Different keys can be spelled alike, as 1 and "1" are. */
    const char *name = arena_strdup(search->arena, path);
    if (map_get(&search->by_path, name))
        name = arena_printf(search->arena, "%s#%zu", path, search->found.count);
    PUSH(search->arena, search->found, (Found){name, object});
    map_set(search->arena, &search->by_path, name, object);
    return false;
}

static Object *storage_of(Object *object)
{
    return object->kind == OBJECT_TENSOR ? object->tensor->storage : object;
}

static const Logical *value_of(Arena *arena, const Object *object)
{
    if (object->kind == OBJECT_TENSOR)
        return logical_stored(arena, object->tensor);
    Shape shape = {1, {(int64_t)(recipe_size(object->data) / object->dtype->size)}};
    return logical_flat(arena, object->data, object->dtype, &shape);
}

_Noreturn static void refuse_unlike(const ShardSet *set, const char *path, int rank)
{
    refuse(
        "%s, a tensor outside the model, is not alike in %s and %s; if the shards do belong together, give "
        "replicas=first",
        path, set->names[0], set->names[rank]);
}

static const Logical *join_copies(Arena *arena, const ShardSet *set, Object *const *stored, const char *path,
                                  Replicas replicas)
{
    const Logical **copies = NEW_ARRAY(arena, const Logical *, (size_t)set->ranks);
    copies[0] = value_of(arena, stored[0]);
    for (int rank = 1; rank < set->ranks && replicas != REPLICAS_FIRST; rank++) {
        copies[rank] = stored[rank] ? value_of(arena, stored[rank]) : NULL;
        if (!logical_alike(copies[rank], copies[0]))
            refuse_unlike(set, path, rank);
    }
    return replicas_join(arena, copies, set->ranks, replicas,
                         arena_printf(arena, "%s of %s", path, set->names[0]));
}

/* A view normally keeps only a tensor's own elements of its storage. But if several tensors share one that
 * the model does not use, the whole storage is joined, so that they go on sharing it. */
static Map count_users(Arena *arena, const Search *search)
{
    Map users = {0};
    FOR_EACH(found, search->found) {
        const Object *storage = storage_of(found->object);
        size_t **count = (size_t **)map_place(arena, &users, &storage, sizeof(Object *));
        if (!*count)
            *count = NEW(arena, size_t);
        ++**count;
    }
    return users;
}

static Object **counterparts(Arena *arena, const Search *searches, const Found *found, bool as_storage)
{
    int ranks = searches->set->ranks;
    Object **stored = NEW_ARRAY(arena, Object *, (size_t)ranks);
    for (int rank = 0; rank < ranks; rank++) {
        Object *object = map_get(&searches[rank].by_path, found->path);
        if (object && object->kind == found->object->kind)
            stored[rank] = as_storage ? storage_of(object) : object;
    }
    return stored;
}

static const Param *followed_param(const Model *model, const Object *object)
{
    Param *param = object->kind == OBJECT_TENSOR ? model_entry_of(model, object->tensor) : NULL;
    /* A scale that was paired with its weight is no longer in the model. */
    return param && map_get(&model->by_name, param->name) ? param : NULL;
}

void extras_join(Arena *arena, ShardSet *set, const Model *model, const Family *family, Replicas replicas)
{
    Arena *scratch = arena_child(arena);
    Search *searches = NEW_ARRAY(scratch, Search, (size_t)set->ranks);
    for (int rank = 0; rank < set->ranks; rank++) {
        searches[rank] = (Search){.arena = scratch, .set = set, .family = family};
        object_walk(scratch, set->shards[rank].graph.root, visit, &searches[rank]);
        FOR_EACH(found, searches[rank].found)
            if (replicas != REPLICAS_FIRST && !map_get(&searches[0].by_path, found->path))
                refuse_unlike(set, found->path, rank);
    }

    Map users = count_users(scratch, &searches[0]);
    Map taken = {0};
    FOR_EACH(found, searches[0].found) {
        Object *storage = storage_of(found->object);
        bool as_storage = *(size_t *)map_get_at(&users, storage) > 1 && !model_uses_storage(model, storage);
        if (as_storage && map_get_at(&taken, storage))
            continue;
        map_set_at(scratch, &taken, storage, storage);
        Extra extra = {counterparts(arena, searches, found, as_storage), NULL,
                       followed_param(model, found->object)};
        if (!extra.follows)
            extra.value = join_copies(arena, set, extra.stored, found->path, replicas);
        PUSH(arena, set->extras, extra);
    }
    arena_clear(scratch);
}

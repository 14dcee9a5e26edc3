#include "reshard/optimizer/saved.h"

#include "reshard/tensor/low_rank.h"

static const Wrapper wrappers[] = {
    {"base_optimizer_state", "single_partition_of_fp32_groups", PACK_PARTITION},
    {"optimizer_state_dict", "fp32_flat_groups", PACK_PIECES},
    {"optimizer_state_dict", "fp32_groups_flat", PACK_GROUP}, /* DeepSpeed, around a fused optimizer */
    {"optimizer_state_dict", "fp32_groups", PACK_NONE},       /* DeepSpeed, around any other */
    {"optimizer_state_dict", "fp32_from_fp16", PACK_NONE}, /* FP16_Optimizer of GLM and early Megatron-LM */
    {"optimizer", "fp32_from_fp16_params", PACK_NONE},     /* Megatron-LM */
    {"optimizer", "fp32_from_fp16", PACK_NONE},
    {NULL, NULL, PACK_NONE},
};

/* ---- Reading ---- */

_Noreturn static void refuse_form(const Saved *saved)
{
    refuse("%s holds optimizer state in a form that ckptfs does not know", saved->file);
}

static const Wrapper *find_wrapper(const Saved *saved, bool is_zero)
{
    for (const Wrapper *wrapper = wrappers; wrapper < wrappers + COUNT_OF(wrappers); wrapper++) {
        if (is_zero != (wrapper->packing >= PACK_PARTITION))
            continue;
        if (!wrapper->inner || (object_get(saved->object, wrapper->inner) &&
                                object_is_sequence(object_get(saved->object, wrapper->masters))))
            return wrapper;
    }
    refuse_form(saved);
}

static void parse_elastic(Arena *arena, Saved *saved)
{
    FOR_EACH(entry, saved->inner->items) {
        PUSH(arena, saved->indices, (Index){.group = saved->groups.count, .entry = *entry});
        PUSH(arena, saved->groups, object_container(arena, OBJECT_DICT));
    }
}

static void parse_groups(Arena *arena, Saved *saved)
{
    const Object *state = object_get(saved->inner, "state");
    const Object *groups = object_get(saved->inner, "param_groups");
    if (!object_is_mapping(state) || !object_is_sequence(groups))
        refuse_form(saved);
    Map listed = {0};
    size_t entries = 0;
    FOR_EACH(group, groups->items) {
        Object *keys = object_get(*group, "params");
        if (!object_is_mapping(*group) || !object_is_sequence(keys) ||
            (keys->items.count && map_get_at(&listed, keys)))
            refuse_form(saved);
        map_set_at(arena, &listed, keys, keys);
        FOR_EACH(key, keys->items) {
            Index index = {saved->groups.count, *key, object_find(state, *key), NULL};
            entries += index.entry != NULL;
            PUSH(arena, saved->indices, index);
        }
        PUSH(arena, saved->groups, *group);
    }
    if (entries != state->members.count)
        refuse("%s has optimizer state that belongs to none of its param_groups", saved->file);
}

const Object *saved_groups_masters(const Saved *saved, size_t group)
{
    if (!saved->masters || saved->wrapper->packing != PACK_NONE)
        return NULL;
    const Object *masters = saved->masters->items.items[group];
    if (!object_is_sequence(masters))
        refuse_form(saved);
    return masters->items.count != object_get(saved->groups.items[group], "params")->items.count ? masters
                                                                                                 : NULL;
}

static void parse_masters(Saved *saved)
{
    bool is_packed = saved->wrapper->packing != PACK_NONE;
    const Objects *lists = &saved->masters->items;
    if (lists->count != (is_packed ? saved->indices.count : saved->groups.count))
        refuse_form(saved);
    for (size_t i = 0, position = 0; i < saved->indices.count; i++) {
        Index *index = &saved->indices.items[i];
        position = i && index[-1].group == index->group ? position + 1 : 0;
        if (saved_groups_masters(saved, index->group))
            continue;
        index->master = is_packed ? lists->items[i] : lists->items[index->group]->items.items[position];
        if (!object_as_tensor(index->master) ||
            (is_packed && position && saved->wrapper->packing != PACK_PIECES))
            refuse_form(saved);
    }
}

Saved saved_parse(Arena *arena, const ShardSet *set, int rank, bool is_zero)
{
    Object *object = object_get(set->shards[rank].graph.root, is_zero ? "optimizer_state_dict" : "optimizer");
    Saved saved = {.file = set->names[rank], .object = object};
    const Wrapper *wrapper = saved.wrapper = find_wrapper(&saved, is_zero);
    saved.inner = wrapper->inner ? object_get(object, wrapper->inner) : object;
    saved.masters = wrapper->masters ? object_get(object, wrapper->masters) : NULL;
    if (wrapper->packing == PACK_PARTITION && object_is_sequence(saved.inner))
        parse_elastic(arena, &saved);
    else
        parse_groups(arena, &saved);
    FOR_EACH(index, saved.indices)
        if (index->entry && !object_is_mapping(index->entry))
            refuse_form(&saved);
    if (saved.masters)
        parse_masters(&saved);
    return saved;
}

bool saved_same_form(const Saved *a, const Saved *b)
{
    return a->wrapper == b->wrapper && object_is_sequence(a->inner) == object_is_sequence(b->inner);
}

bool saved_count(Arena *arena, const Object *object, int64_t *count)
{
    const Tensor *tensor = object_as_tensor(object);
    if (!tensor || shape_elements(tensor->shape) != 1)
        return object_integer(object, count);
    const Logical *stored = logical_stored(arena, tensor);
    if (dtype_is_computable(stored->dtype))
        stored = logical_as_type(arena, stored, FLOAT32);
    const DType *dtype = stored->dtype;
    union {
        float single;
        double real;
        int32_t narrow;
        int64_t wide;
    } value;
    if (dtype != FLOAT32 && dtype != FLOAT64 && dtype != INT32 && dtype != INT64)
        return false;
    memcpy(&value, recipe_load(arena, logical_bytes(arena, stored)), dtype->size);
    return object_integer(dtype->floating ? object_float(arena, dtype == FLOAT32 ? value.single : value.real)
                                          : object_int(arena, dtype == INT32 ? value.narrow : value.wide),
                          count);
}

Object *index_value(const Index *index, const Object *key)
{
    return key ? object_find(index->entry, key) : index->master;
}

static const Object *state_of(const Saved *saved)
{
    return object_is_sequence(saved->inner) ? saved->inner : object_get(saved->inner, "state");
}

typedef struct {
    Arena *arena;
    const Object *state, *masters;
    const char *found;
} StraySearch;

static bool note_stray(void *context, Object *object, const char *path)
{
    StraySearch *search = context;
    const Tensor *tensor = object_as_tensor(object);
    bool is_large = tensor ? shape_elements(tensor->shape) > 1 : object->kind == OBJECT_STORAGE;
    if (is_large && !search->found)
        search->found = arena_strdup(search->arena, path);
    return !tensor && !search->found && object != search->state && object != search->masters;
}

const char *stray_tensor(Arena *arena, const Object *object, const Saved *saved)
{
    StraySearch search = {arena, saved ? state_of(saved) : NULL, saved ? saved->masters : NULL, NULL};
    if (object_is_container(object) || object_as_tensor(object))
        object_walk(arena, object, note_stray, &search);
    return search.found;
}

/* ---- Writing ---- */

static Object *list_masters(Arena *arena, const Saved *origin, size_t groups, const Indices *indices)
{
    bool is_packed = origin->wrapper->packing != PACK_NONE;
    Object *masters = object_container(arena, OBJECT_LIST);
    while (!is_packed && masters->items.count < groups)
        object_append(arena, masters, object_container(arena, OBJECT_LIST));
    FOR_EACH(index, *indices)
        if (index->master)
            object_append(arena, is_packed ? masters : masters->items.items[index->group], index->master);
    return masters;
}

static void substitute_elastic(Arena *arena, const Saved *origin, const Indices *indices, Map *copies)
{
    Object *entries = object_container(arena, OBJECT_LIST);
    FOR_EACH(index, *indices)
        object_append(arena, entries, index->entry);
    map_set_at(arena, copies, origin->inner, entries);
}

static void substitute_groups(Arena *arena, const Saved *origin, const Objects *groups,
                              const Indices *indices, Map *copies)
{
    Object *state = object_container(arena, OBJECT_DICT);
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(group, *groups) {
        object_add(arena, *group, "params", OBJECT_LIST);
        object_append(arena, list, *group);
    }
    for (size_t i = 0; i < indices->count; i++) {
        const Index *index = &indices->items[i];
        /* Before torch 1.6 the keys were addresses. Loaders go by position, so any will do. */
        Object *key = indices->count == origin->indices.count ? origin->indices.items[i].key
                                                              : object_int(arena, (int64_t)i);
        object_append(arena, object_get(groups->items[index->group], "params"), key);
        if (index->entry)
            object_put(arena, state, key, index->entry);
    }
    map_set_at(arena, copies, state_of(origin), state);
    map_set_at(arena, copies, object_get(origin->inner, "param_groups"), list);
}

void saved_substitute(Arena *arena, const Saved *origin, const Objects *groups, const Indices *indices,
                      Map *copies)
{
    if (origin->masters)
        map_set_at(arena, copies, origin->masters, list_masters(arena, origin, groups->count, indices));
    if (object_is_sequence(origin->inner))
        substitute_elastic(arena, origin, indices, copies);
    else
        substitute_groups(arena, origin, groups, indices, copies);
}

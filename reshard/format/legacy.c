#include "reshard/format/legacy.h"

#include <inttypes.h>

#include "reshard/format/bytes.h"
#include "reshard/format/diagnose.h"
#include "reshard/format/pickle/pickle.h"
#include "reshard/format/storage_id.h"

enum { LEGACY_VERSION = 1001, COUNT_SIZE = 8 };

/* Where a storage lies is known only once the pickle has ended. Until then zeros of its size stand in. */
typedef struct {
    const char *key;
    Object *storage;
    size_t item_size;
    bool placed;
} Root;

/* Before torch 0.4, a storage could be a part of another. */
typedef struct {
    Object *storage;
    Object *root;
    uint64_t offset; /* in bytes */
} View;

typedef struct {
    Arena *arena;
    Arena *scratch;
    const char *name;
    VECTOR(Root *) roots;
    Map roots_by_key;
    VECTOR(View *) views;
    Map views_by_storage;
} Legacy;

static Object *root_storage(Legacy *legacy, const StorageId *id)
{
    Root *root = map_get(&legacy->roots_by_key, id->key);
    if (root)
        return storage_seen_again(legacy->arena, id, root->storage);
    root = NEW(legacy->scratch, Root);
    root->key = arena_strdup(legacy->scratch, id->key);
    root->storage = storage_from_id(legacy->arena, id, recipe_zeros(legacy->arena, id->size));
    root->item_size = id->dtype->size;
    map_set(legacy->scratch, &legacy->roots_by_key, id->key, root);
    PUSH(legacy->scratch, legacy->roots, root);
    return root->storage;
}

/* id->view is (key, offset, elements). */
static Object *view_storage(Legacy *legacy, const StorageId *id, Object *root)
{
    int64_t available = (int64_t)(recipe_size(root->data) / id->dtype->size), offset, elements;
    if (!object_integer(object_at(id->view, 1), &offset) ||
        !object_integer(object_at(id->view, 2), &elements) || offset < 0 || elements < 0 ||
        elements > available - offset)
        refuse_damaged(legacy->name, "a slice reaches outside storage %s", id->key);
    const Recipe *data = recipe_zeros(legacy->arena, (uint64_t)elements * id->dtype->size);
    View *view = NEW(legacy->scratch, View);
    *view = (View){storage_from_id(legacy->arena, id, data), root, (uint64_t)offset * id->dtype->size};
    map_set_at(legacy->scratch, &legacy->views_by_storage, view->storage, view);
    PUSH(legacy->scratch, legacy->views, view);
    return view->storage;
}

static Object *resolve(void *context, const Object *id)
{
    Legacy *legacy = context;
    const char *tag = object_text(object_at(id, 0));
    if (tag && !strcmp(tag, "module")) /* ('module', class, file, source) */
        return object_at(id, 1);
    StorageId storage = storage_id_read(id, legacy->name);
    Object *root = root_storage(legacy, &storage);
    return storage.view ? view_storage(legacy, &storage, root) : root;
}

/* Returns the offset past the storage. */
static uint64_t place_root(Legacy *legacy, const Recipe *file, uint64_t offset, const char *key)
{
    Root *root = key ? map_get(&legacy->roots_by_key, key) : NULL;
    if (!root || root->placed)
        refuse_damaged(legacy->name, "its list of storages does not match its tensors");
    uint64_t size = recipe_size(root->storage->data);
    if (COUNT_SIZE + size > recipe_size(file) - offset)
        refuse_cut_off(legacy->name, "it ends within storage %s", key);
    uint8_t count[COUNT_SIZE];
    recipe_fetch(file, offset, sizeof count, count);
    if (little_endian(count, sizeof count) != size / root->item_size)
        refuse_damaged(legacy->name, "storage %s does not have the %" PRIu64 " elements that it should", key,
                       size / root->item_size);
    root->storage->data = recipe_slice(legacy->arena, file, offset + COUNT_SIZE, size);
    root->placed = true;
    return offset + COUNT_SIZE + size;
}

static void place_storages(Legacy *legacy, const Recipe *file, uint64_t offset, const Object *keys)
{
    if (!object_is_sequence(keys))
        refuse_damaged(legacy->name, "its list of storages is missing");
    for (size_t i = 0; i < keys->items.count; i++)
        offset = place_root(legacy, file, offset, object_text(keys->items.items[i]));
    FOR_EACH(root, legacy->roots)
        if (!(*root)->placed)
            refuse_damaged(legacy->name, "storage %s has no data", (*root)->key);
    if (offset != recipe_size(file))
        refuse("%s has %" PRIu64
               " bytes after its last storage, which a view would lose; save one object to a file",
               legacy->name, recipe_size(file) - offset);
    FOR_EACH(view, legacy->views) {
        Object *storage = (*view)->storage;
        storage->data =
            recipe_slice(legacy->arena, (*view)->root->data, (*view)->offset, recipe_size(storage->data));
    }
}

/* A zip archive has no views of storages, so tensors that share memory must come to share the root. */
static bool move_to_root(void *context, Object *object, const char *path)
{
    (void)path;
    const Legacy *legacy = context;
    Tensor *tensor = object->kind == OBJECT_TENSOR ? object->tensor : NULL;
    const View *view = tensor ? map_get_at(&legacy->views_by_storage, tensor->storage) : NULL;
    if (view && view->offset % tensor->dtype->size == 0 && shape_elements(tensor->shape)) {
        tensor->storage = view->root;
        tensor->offset += (int64_t)(view->offset / tensor->dtype->size);
    }
    return true;
}

Graph legacy_read(Arena *arena, const Recipe *file, const char *name)
{
    Legacy legacy = {.arena = arena, .scratch = arena_child(arena), .name = name};
    Cursor input = cursor_from_file(legacy.scratch, file, name);
    pickle_parse(legacy.scratch, &input, NULL, NULL, NULL); /* the magic number */
    int64_t version;
    if (!object_integer(pickle_parse(legacy.scratch, &input, NULL, NULL, NULL).root, &version) ||
        version != LEGACY_VERSION)
        refuse_damaged(name,
                       "it starts like torch's format before 1.6, but the version that follows is wrong");
    pickle_parse(legacy.scratch, &input, NULL, NULL,
                 NULL); /* the host; data is little-endian whatever it says */

    Graph graph = pickle_parse(arena, &input, resolve, &legacy, NULL);
    const Object *keys = pickle_parse(legacy.scratch, &input, NULL, NULL, NULL).root;
    place_storages(&legacy, file, input.offset, keys);
    if (legacy.views.count)
        object_walk(legacy.scratch, graph.root, move_to_root, &legacy);
    arena_clear(legacy.scratch);
    return graph;
}

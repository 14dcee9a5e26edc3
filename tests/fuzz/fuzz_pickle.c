/* A data.pkl with no archive around it, so that no length or CRC stops a mutation. Storages hold zeros. */
#include "reshard/format/pickle/pickle.h"
#include "reshard/format/storage_id.h"
#include "tests/fuzz/harness.h"

static Object *resolve(void *arena, const Object *persistent_id)
{
    StorageId id = storage_id_read(persistent_id, "input");
    return storage_from_id(arena, &id, recipe_zeros(arena, id.size));
}

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    Cursor input = cursor_from_memory(bytes, size, "input");
    check_graph(arena, pickle_parse(arena, &input, resolve, arena, NULL));
}

#include "reshard/format/safetensors.h"
#include "tests/fuzz/harness.h"

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    Object *tensors = safetensors_read(arena, recipe_literal(arena, bytes, size), "input");
    const Recipe *written =
        safetensors_write(arena, tensors, size % 2 ? WIDER_TYPES_FIRST : ROUNDER_SIZES_FIRST);
    accepted();
    const Object *again = safetensors_read(arena, written, "the rewritten file");
    tensors->state = again->state; /* the writer adds a note, and mends those that are not UTF-8 */
    require(object_equal(tensors, again), "names, types or shapes change when read back");
    for (size_t i = 0; i < tensors->members.count; i++) {
        const Member *member = &tensors->members.items[i];
        const Recipe *before = member->value->tensor->storage->data;
        const Recipe *after = object_find(again, member->key)->tensor->storage->data;
        require(!memcmp(recipe_load(arena, before), recipe_load(arena, after), recipe_size(before)),
                "data changes when read back");
    }
}

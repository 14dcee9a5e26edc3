#include "reshard/format/text/json.h"
#include "tests/fuzz/harness.h"

static Object *read_back(Arena *arena, const char *text)
{
    return json_read(arena, text, strlen(text), "the rewritten text");
}

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    const Object *root = json_read(arena, bytes, size, "input");
    accepted();
    const Object *again = read_back(arena, json_write(arena, root));
    require(object_equal(again, read_back(arena, json_write_compact(arena, again))), "the two styles differ");
    bool ascii = true; /* invalid UTF-8 is replaced on the way out */
    for (size_t i = 0; i < size; i++)
        ascii &= (uint8_t)bytes[i] < 0x80;
    require(!ascii || object_equal(root, again), "values change when read back");
}

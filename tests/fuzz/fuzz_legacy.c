#include "reshard/format/legacy.h"
#include "tests/fuzz/harness.h"

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    check_graph(arena, legacy_read(arena, recipe_literal(arena, bytes, size), "input"));
}

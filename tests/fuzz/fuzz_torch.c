/* Zip archives, and whatever else may bear the name of a torch.save file. */
#include "tests/fuzz/harness.h"

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    check_graph(arena, torch_read(arena, recipe_literal(arena, bytes, size), "input"));
}

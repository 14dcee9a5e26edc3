#include "reshard/recipe/node.h"

const Recipe *recipe_cached(Arena *arena, const Recipe *recipe)
{
    (void)arena;
    return recipe;
}

#pragma once

#include "reshard/recipe/recipe.h"

/* A number that differs whenever the recipe's bytes may, and is the same in every process that makes the same
 * recipe from the same files (see source_fingerprint()). Reads no data. Refuses when memory is short. */
uint64_t recipe_fingerprint(const Recipe *recipe);

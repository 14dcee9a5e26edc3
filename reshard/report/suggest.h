/* The views that make sense for a source, for `inspect` to end with. */
#pragma once

#include "reshard/model/checkpoint.h"

/* A LIST of {"purpose": TEXT, "options": TEXT}. A view is listed only if it can be planned without a doubt,
 * or lacks no more than a path that the user must fill in.
 * Those with as= are left out unless `converts`. */
Object *suggest_views(Arena *arena, const Checkpoint *checkpoint, bool converts);

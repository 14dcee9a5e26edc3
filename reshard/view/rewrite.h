/* The fields of shards and configuration files that name a size. */
#pragma once

#include "reshard/view/plan.h"

/* Works out the family's rewrites, and adds a virtual file for each configuration file that they change. */
void plan_rewrites(Plan *plan);

/* Sets those paths that `root` already has, and those after a `+`. Returns whether any value changed. */
bool settings_apply(Arena *arena, const Settings *settings, Object *root);

/* Adds a virtual file that holds `json`. `origin` is the source file it stands in for, or NULL. */
void plan_add_json(Plan *plan, const char *path, const Object *json, const char *origin);

/* Once the layout has placed its descriptor, adds the others of the same checkpoint. */
void plan_twin_descriptors(Plan *plan);

/* Stands in for a folder of YAML files, if the settings change it. */
void plan_rewrite_yaml(Plan *plan, const Neighbour *folder, const Settings *settings);

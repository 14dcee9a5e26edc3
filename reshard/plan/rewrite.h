/* The fields of shards and configuration files that name a size. */
#pragma once

#include "reshard/plan/plan.h"

/* Works out the family's rewrites, and adds a virtual file for each configuration file that they change. */
void plan_rewrites(Plan *plan);

/* Sets those paths that `root` already has, and those after a `+`. Returns whether any value changed. */
bool fields_apply(Arena *arena, const Fields *fields, Object *root);

/* Adds a virtual file that holds `json`. `origin` is the source file it stands in for, or NULL. */
void plan_add_json(Plan *plan, const char *path, const Object *json, const char *origin);

/* Sets a key in the view's form of one of the model's JSON files. */
void plan_amend_json(Plan *plan, const char *path, const char *key, Object *value);

/* The virtual file of this path, or NULL. */
VirtualFile *plan_find(const Plan *plan, const char *path);

/* Stands in for a folder of YAML files, if the fields change it. */
void plan_rewrite_yaml(Plan *plan, const Neighbour *folder, const Fields *fields);

/* Applying a name map. */
#pragma once

#include "reshard/model/model.h"

/* From each tensor of `from` to those that it holds. `to` has a param for each that is expected, with no
 * pieces yet and a `whole` of the right shape. Returns the first tensor that the map has no entry for, or
 * NULL. */
const Param *names_split(const NameMap *map, Facts *facts, const Model *from, Model *to);

/* From the entries of `from`, a model on one rank, to those that hold them, which are added to `to`. An entry
 * that the map does not name is added as it is; returns the first of these, or NULL. */
const Param *names_fuse(const NameMap *map, Facts *facts, const Model *from, Model *to);

/* What names_fuse() would call the param, under a map whose entries hold one tensor each; NULL if it is left
 * out. */
const char *names_rename(Arena *arena, const NameMap *map, Facts *facts, const Model *from,
                         const Param *param);

/* For a map with no conditions: from what an entry holds to its name if `is_held`, else the other way. A name
 * that no entry has stays. */
const char *name_translate(Arena *arena, const NameMap *map, const char *name, bool is_held);

/* Whether the rule's condition holds for a name that it has matched. */
bool name_rule_applies(const NameRule *rule, Facts *facts, const Match *match);

/* From the name of an item to that of its stack. Returns its index, or -1 if it is of no such stack. */
int64_t name_stack(Arena *arena, const NameRule *stack, const char **name);

/* The name of one item of a stack. A name that has a number there already is of no stack, so it gets only the
 * rule's other changes. Returns whether `index` was used. */
bool name_unstack(Arena *arena, const NameRule *stack, const char **name, int64_t index);

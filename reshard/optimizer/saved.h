/* One pickled optimizer, whatever wraps it: torch's dict of `state` and `param_groups`, and master weights.
 */
#pragma once

#include "reshard/format/object.h"

/* What one index of the optimizer stands for. */
typedef enum {
    PACK_NONE,      /* a parameter */
    PACK_GROUP,     /* a group, flattened and joined */
    PACK_PARTITION, /* ZeRO 1 and 2: one data-parallel rank's part of that */
    PACK_PIECES,    /* ZeRO 3: one rank's part of each parameter of a sub-group, joined */
} Packing;

typedef struct {
    const char *inner;   /* the key of torch's dict; NULL if it is not wrapped */
    const char *masters; /* the key of the master weights, or NULL */
    Packing packing;
} Wrapper;

/* One index. */
typedef struct {
    size_t group;
    Object *key;
    Object *entry;  /* its dict in `state`, or NULL */
    Object *master; /* or NULL; see saved_groups_masters() */
} Unit;

typedef VECTOR(Unit) Units;

typedef struct {
    const char *file;
    const Wrapper *wrapper;
    Object *object;
    Object *inner; /* torch's dict; in elastic ZeRO files, a list with one entry a group */
    Object *masters;
    Objects groups; /* their options; `params` among them */
    Units units;
} Saved;

/* Refuses an optimizer of no known form. */
Saved saved_parse(Arena *arena, Object *object, const char *file, bool is_zero);

/* Whether the state of one can be written in the form of the other. */
bool saved_same_form(const Saved *a, const Saved *b);

/* Where only a group's half-precision parameters have master weights, its units have none: returns that
 * group's list of them. Else NULL. */
const Object *saved_groups_masters(const Saved *saved, size_t group);

/* The unit's value under `key`, or its master weights for NULL. */
Object *unit_value(const Unit *unit, const Object *key);

/* The path of a tensor with several elements that is neither state nor master weights, or NULL. With no
 * `saved`, of any in `object`. */
const char *stray_tensor(Arena *arena, const Object *object, const Saved *saved);

/* Makes object_clone() put these groups and units for those of `like`. Sets each group's `params`. */
void saved_substitute(Arena *arena, const Saved *like, const Objects *groups, const Units *units,
                      Map *copies);

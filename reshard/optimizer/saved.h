/* One pickled optimizer, in any wrapper: torch's dict of `state` and `param_groups`, and master weights. */
#pragma once

#include "reshard/store/shards.h"
#include "reshard/tensor/flat.h"

typedef struct {
    const char *inner;   /* the key of torch's dict; NULL if it is not wrapped */
    const char *masters; /* the key of the master weights, or NULL */
    Packing packing;
} Wrapper;

/* One item of a group's `params`, by whose number torch files its state: a parameter, or a flat buffer. */
typedef struct {
    size_t group;
    Object *key;
    Object *entry;  /* its dict in `state`, or NULL */
    Object *master; /* or NULL; see saved_groups_masters() */
} Index;

typedef VECTOR(Index) Indices;

typedef struct {
    const char *file;
    const Wrapper *wrapper;
    Object *object;
    Object *inner; /* torch's dict; in elastic ZeRO files, a list with one entry a group */
    Object *masters;
    Objects groups; /* their options; `params` among them */
    Indices indices;
} Saved;

/* The optimizer in one rank's model file or ZeRO file. Refuses one of no known form. */
Saved saved_parse(Arena *arena, const ShardSet *set, int rank, bool is_zero);

/* Whether the state of one can be written in the form of the other. */
bool saved_same_form(const Saved *a, const Saved *b);

/* Where only a group's half-precision parameters have master weights, its indices have none: returns that
 * group's list of them. Else NULL. */
const Object *saved_groups_masters(const Saved *saved, size_t group);

/* The index's value under `key`, or its master weights for NULL. */
Object *index_value(const Index *index, const Object *key);

/* Whether it is a whole number, or a tensor of one; if so, stores it. Reads the tensor, and refuses if its
 * record is damaged. */
bool saved_count(Arena *arena, const Object *object, int64_t *count);

/* The path of a tensor with several elements that is neither state nor master weights, or NULL. With no
 * `saved`, of any in `object`. */
const char *stray_tensor(Arena *arena, const Object *object, const Saved *saved);

/* Makes object_clone() replace the groups and indices of `origin` with these. Sets each group's `params`. */
void saved_substitute(Arena *arena, const Saved *origin, const Objects *groups, const Indices *indices,
                      Map *copies);

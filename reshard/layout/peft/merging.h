/* A merge in progress. Private to this folder. */
#pragma once

#include "reshard/layout/peft/adapter.h"
#include "reshard/layout/peft/base.h"

/* A tensor of the merged model. */
typedef struct {
    const char *name;
    const Param *source;  /* in the base; for a head that its files leave out, the embedding */
    const Logical *start; /* the base's values, or those that replace them */
    const Change *change; /* NULL if the adapter has none */
} Merged;

typedef struct {
    Arena *arena;
    AdapterConfig config;
    BaseModel base;
    Object *settings;       /* a copy of config.json, for the view */
    VECTOR(Merged) tensors; /* by the index of the base's params, and then the head if they lack it */
} Merging;

/* If `name` is that of a head which the base's files leave out because it is tied, adds it with the
 * embedding's values. Else returns NULL. */
Merged *head_add(Merging *merging, const char *name);

/* Whether `name` is that of a head that the model has, but no file does. */
bool head_is_left_out(const Merging *merging, const char *name);

/* Once every tensor has its change and its start: unties the head if training made it differ from the
 * embedding, and follows a resized vocabulary. Changes `settings`, and may add or remove the head. Refuses
 * any other change of shape. */
void head_settle(Merging *merging);

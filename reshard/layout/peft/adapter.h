/* An adapter's tensors, sorted by the tensor of the base that they change. */
#pragma once

#include "reshard/layout/peft/config.h"
#include "reshard/model/model.h"

typedef enum {
    ROLE_WHOLE, /* replaces the base's tensor, before any sum */
    ROLE_A,
    ROLE_B,
    ROLE_MAGNITUDE, /* DoRA's */
    ROLE_BIAS,      /* lora_B's */
    ROLE_COUNT
} Role;

typedef struct Change {
    const char *name;   /* of the base's tensor, as the model calls it in memory */
    const char *module; /* that name without its last word */
    const char *file;
    const Logical *tensors[ROLE_COUNT]; /* NULL for those that it lacks */
    bool is_embedding;
    bool is_copy; /* its ROLE_WHOLE was trained as a copy, so a tensor that was tied to it no longer is */
    float scale;  /* of B @ A, or of ROLE_BIAS */
} Change;

typedef VECTOR(Change *) Changes;

/* `trained` is from a trainer's files, and `saved` from PEFT's; either may be NULL. Given both, `saved`
 * supplies only the whole tensors that `trained` lacks, which are the frozen ones. Refuses a tensor that it
 * does not understand, and a change whose tensors do not fit each other or the config. */
Changes adapter_changes(Arena *arena, const Model *trained, const Model *saved, const AdapterConfig *config);

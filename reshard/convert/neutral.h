/* The neutral form of a model: its traits, and its weights as whole, unfused [out, in] tensors under the
 * names that rules/neutral.json lists.
 */
#pragma once

#include "reshard/scan/checkpoint.h"

typedef struct {
    const char *name;
    Shape shape;
    bool is_vocab;
    const Logical *tensor;
    const Param *origin; /* the source's tensor that holds it */
} Part;

typedef struct {
    const char *label; /* the source's, for messages */
    Object *traits;    /* a DICT of those that are known */
    Strings essential; /* the traits on which its output depends */
    VECTOR(Part) parts;
    Map by_name;
} Neutral;

/* Refuses unless every essential trait is known and the tensors are exactly those that the traits call for.
 * `as` is the target's name, for messages. */
Neutral *neutral_read(Arena *arena, const Checkpoint *source, const char *as);

/* Adds the family's tensors to a made-up checkpoint and to its one set of shards. Returns the first part that
 * the family has no place for, or NULL. */
const Part *neutral_write(const Neutral *neutral, Checkpoint *target, Facts *facts);

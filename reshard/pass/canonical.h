/* The steps of pass_canonical(). */
#pragma once

#include "reshard/pass/pass.h"

typedef struct {
    const Model *source;
    Model *canonical;
    Arena *of_params; /* holds its params, but not their tensors */
    const char *as;
    int64_t padded_rows; /* that a vocabulary keeps; 0 for its true size */
    Doubts *doubts;      /* about settings that no list knows, and values that were assumed */
    Facts facts;         /* the source's, over its whole tensors */
} Conversion;

/* Sets `facts`. What config= says of the output overrides the source's, and a value that it contradicts is a
 * doubt. */
void settings_find_facts(Arena *arena, Conversion *conversion);

/* Refuses a source, or a config=, whose settings as= would lose.
 *
 * Each key of its configurations is read by the family's facts, has the one value that conversions express,
 * is harmless, or is named in ignore=. Any other key that is switched on is a doubt: every release and every
 * fork adds settings, so those that change the output cannot be listed. */
void allow_list_check(Conversion *conversion);

/* Gives the canonical model its settings. Refuses if one that the output depends on is unknown; one that is
 * assumed is a doubt. */
void settings_read(Conversion *conversion);

/* Refuses if the model lacks a tensor of its architecture, or has more layers. Tensors of other names, such
 * as a classifier, may be there. */
void check_complete(Arena *arena, const Model *source);

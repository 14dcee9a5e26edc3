/* config=: a Hugging Face config.json from elsewhere, for a source that does not record what it says.
 *
 * The Hugging Face family that detects the file reads the model's settings from it. For a source that has
 * such a family's own tensors, the file stands in for the folder's config.json.
 */
#pragma once

#include "reshard/model/checkpoint.h"

typedef struct Supplied {
    const char *label; /* "config=PATH" */
    const Family *family;
    Evidence evidence; /* the file alone, as config.json */
    Object *settings;  /* a DICT of those that the file settles */
    Strings tokenizer; /* the paths of the tokenizer's files beside it, each among the folder's neighbours */
    bool stands_in;
    bool is_needed; /* whether the source would be read otherwise without it */
} Supplied;

/* Opens the file that config= names, and returns its path among the folder's neighbours. */
const char *supplied_path(Folder *folder);

/* The next three do nothing without config=, and refuse a file that cannot be read. */

/* Makes the file the folder's config.json. */
void supplied_stand_in(Folder *folder);

/* Before detection: stands in if the checkpoint may be of a Hugging Face family. */
void supplied_offer(Checkpoint *checkpoint);

/* After detection: sets `evidence.supplied`, gives the counts that cuts need where the source lacks them, and
 * gives the settings as the fact `supplied`. */
void supplied_read(Checkpoint *checkpoint);

/* The facts of the file by itself. */
Facts supplied_facts(Arena *arena, const Supplied *supplied);

/* Adds a doubt if the source's `own` facts record another value for the setting than the file has. */
void supplied_compare(const Model *source, Facts *own, const char *setting, Doubts *doubts);

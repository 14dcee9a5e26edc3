/* The owner, mode and times of something made from several source files. */
#pragma once

#include "reshard/store/site.h"

/* Merges one source into `merged`, which starts zeroed. The first source gives the owner and group.
 * Afterwards the mode lets nobody do what they could not do to every source, on the path that led to it. */
void access_merge(struct stat *merged, const Resolved *source);

/* Takes every right from those who may not search this folder. */
void access_pass_gate(struct stat *merged, const Resolved *gate);

/* Differs whenever the owner, the group or the mode does. */
uint64_t access_hash(const struct stat *merged);

/* Whether the files of a checkpoint's optimizer come from one save. A file from another step has the right
 * shapes and CRCs, so a copy that was interrupted, or a save over an older one, can leave it unnoticed. */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/report/verify.h"

/* For a checkpoint that was read with its optimizer. Reports each file that does not fit the others. */
void saves_check(Verifier *verifier, Arena *arena, const Checkpoint *checkpoint);

/* The most updates that its optimizer has counted for any parameter; -1 if it records no count. */
int64_t saves_step(Arena *arena, const Checkpoint *checkpoint);

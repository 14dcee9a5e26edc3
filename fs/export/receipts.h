/* How the ranks of one export learn which of them finished last, without waiting for each other.
 *
 * Each leaves an empty hidden file in the target when its share is on disk. The name holds a digest of the
 * whole plan, so receipts of another export never count.
 */
#pragma once

#include "fs/cli/ranks.h"
#include "fs/export/target.h"

/* Withdraws this rank's receipt from an earlier attempt. */
void receipt_withdraw(const Target *target, const Walk *walk, Ranks ranks);

/* Leaves this rank's receipt. If all are then there, exactly one rank gets `*last`, and has removed them. */
bool receipt_leave(const Target *target, const Walk *walk, Ranks ranks, bool *last, Error *error);

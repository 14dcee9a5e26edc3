/* How the ranks of one export learn that they write the same view, and which of them finished last, without
 * waiting for each other. Each keeps an empty hidden file in the target:
 *
 *     .ckptfs-CONTENT.COPY-RANK-of-SIZE.busy   a claim: made before the rank looks at the target, and locked
 *     .ckptfs-CONTENT.COPY-RANK-of-SIZE.done   a receipt: the same file, once the rank's share is on disk
 *     .ckptfs-DIGEST-RANK-of-SIZE              an unnamed receipt, of version 0.1.0: it omits the options
 *
 * CONTENT and COPY are the fingerprint of the view. A rank with another CONTENT belongs to another export,
 * and never counts. One with another COPY reads what looks like a copy of the source, such as one on its
 * node's own disk: it counts once its files have been compared. A process that exports alone keeps no file.
 */
#pragma once

#include "fs/base/listing.h"
#include "fs/cli/ranks.h"
#include "fs/export/target.h"

/* Starts zeroed, with a `claim` of -1. */
typedef struct {
    const ExportFolder *target;
    const Walk *walk;
    Ranks ranks;
    Fingerprint fingerprint;
    int claim;
    bool keeps_claim;
    Listing found; /* the names in the target, just after the claim was made */
    bool *vouched; /* by rank */
    bool has_unnamed;
} Receipts;

/* Makes this rank's claim. Fails if a rank of another export is at work in the target. */
bool receipts_begin(Receipts *receipts, const ExportFolder *target, const Walk *walk, Ranks ranks,
                    Error *error);

/* Whether that rank has a claim or receipt with this fingerprint, and so checks its own files. */
bool receipts_vouch_for(const Receipts *receipts, int rank);
bool receipts_has_unnamed(const Receipts *receipts);

/* Call once all files that nobody vouches for have been compared with the view. Makes unnamed receipts count,
 * and removes what other exports left. From here on the claim outlasts a failure. */
void receipts_take_over(Receipts *receipts);

/* Leaves this rank's receipt. If all are then there, exactly one rank gets `*last`, and has removed them. It
 * must still compare the files of the ranks that receipts_vouch_for() then denies. */
bool receipts_finish(Receipts *receipts, bool *last, Error *error);

/* For SCOPED(receipts). */
void drop_receipts(Receipts *receipts);

/* The folders of torch.distributed.checkpoint: `.metadata` and `*.distcp`.
 *
 * They describe whole tensors, whatever ranks saved them, so the checkpoint's sizes are all 1. Megatron's
 * torch_dist appears in Megatron's per-rank layout, and any other state dict as one file a rank.
 */
#pragma once

#include "reshard/format/dcp.h"
#include "reshard/view/plan.h"

extern const Layout distributed_layout;

/* ---- Within the layout ---- */

/* A folder while it is being scanned. */
typedef struct {
    Checkpoint *checkpoint;
    Arena *arena;            /* the scan's */
    Arena *scratch;          /* holds the entries, and ends with the scan */
    const char *const *name; /* of the metadata, as a Param's `files` */
    DcpEntries entries;
    Map files; /* those opened so far, by path */
} Distributed;

/* Checks that the chunks tile the tensor and lie within their files. Each is parsed only when selected. */
const Logical *distributed_tensor(Distributed *saved, const DcpEntry *entry);

/* Parses an entry that is not a tensor. */
Object *distributed_object(Distributed *saved, const DcpEntry *entry);

/* Adds a whole tensor, or else an object, to the model. */
Param *distributed_add(Distributed *saved, const char *name, const Logical *tensor, Object *object);

/* Gives the checkpoint its one set, with a document a rank; then identifies it and lifts the model. */
void distributed_lift(Distributed *saved, Object *const *documents, int ranks);

/* Each reads the entries into the checkpoint, and gives it the layout that will place it. */
void distributed_read_megatron(Distributed *saved);
void distributed_read_plain(Distributed *saved);

/* Places a checkpoint from distributed_read_megatron(), under the names of the view's dialect. */
void distributed_place_megatron(Plan *plan);

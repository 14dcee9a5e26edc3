/* The folders of torch.distributed.checkpoint: `.metadata` and `*.distcp`.
 *
 * They describe whole tensors, whatever ranks saved them, so the checkpoint's sizes are all 1. Megatron's
 * torch_dist appears in Megatron's per-rank layout unless its optimizer is kept, and any other state dict as
 * one file a rank.
 */
#pragma once

#include "reshard/format/dcp.h"
#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

extern const Reader distributed_reader;

extern const Writer distributed_writer; /* the model's tensors under their own names, and nothing else */
extern const Writer torch_dist_writer;  /* for a model of Megatron Core, from any reader */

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

/* Checks that the chunks cover the tensor and lie within their files. Each is parsed only when selected. */
const Logical *distributed_tensor(Distributed *saved, const DcpEntry *entry);

/* Parses an entry that is not a tensor. */
Object *distributed_object(Distributed *saved, const DcpEntry *entry);

/* Adds a whole tensor, or else an object, to the model. */
Param *distributed_add(Distributed *saved, Model *model, const char *name, const Logical *tensor,
                       Object *object);

/* Gives the checkpoint its one set, with a template a rank; then identifies it and joins the model. */
void distributed_join(Distributed *saved, Object *const *roots, int ranks);

/* Each reads the entries into the checkpoint. */
void distributed_read_megatron(Distributed *saved);
void distributed_read_plain(Distributed *saved);

/* ---- run_config.c ---- */

/* Gives a model that has no `args` those of its run_config.yaml, if there is one. */
void run_config_read(Distributed *saved, const Family *family, const Object *common);

/* Adds the source's file as it must read in the view, or else one for a converted model. */
void run_config_add(Plan *plan, bool has_optimizer);

/* ---- buckets.c: the distributed optimizer's dp_reshardable state ---- */

typedef VECTOR(const DcpEntry *) BucketEntries;

/* The optimizer as a rank's own file would have it, from these entries. */
Object *buckets_describe(Distributed *saved, const BucketEntries *entries);

/* Gives the joined model's params their state. */
void buckets_read(Distributed *saved, const BucketEntries *entries);

/* ---- torch_dist.c ---- */

/* Parses an object of Megatron's, which is saved as a list of one. */
Object *torch_dist_object(Distributed *saved, const DcpEntry *entry);

/* Checking files one by one, with no regard to the model that they may be part of. */
#pragma once

#include "reshard/report/verify.h"
#include "reshard/store/folder.h"

typedef struct {
    Verifier *verifier;
    Arena *arena;
    bool crcs_only; /* else values are checked too */

    /* These start zeroed. */
    Map done; /* by name: no file is checked twice */
    Arena *scratch;
} FileCheck;

/* A file of torch.save or safetensors, whatever its name. */
void files_check_one(FileCheck *check, const char *path);

/* The shards of a folder's checkpoints, and every other file that reading them opened. Leaves out the values
 * of the tensors in `measured`, which is keyed by the address of a Tensor. */
void files_check_opened(FileCheck *check, const Folder *folder, const Map *measured);

/* All other files of torch.save, safetensors and distcp in the source, at any depth. */
void files_check_rest(FileCheck *check, const Site *site);

/* The arrangements of files that ckptfs knows. */
#pragma once

#include "reshard/scan/checkpoint.h"

/* One file a tensor-parallel rank, named by the family's patterns or listed by a descriptor. */
extern const Layout ranks_layout;

/* DeepSpeed's ZeRO 3, whose model files hold no weights. */
extern const Layout zero3_layout;

/* Lets the first layout that recognises anything add its checkpoints to the folder. Opens no shard. */
void layouts_find(Folder *folder);

/* Reads them, and refuses a shard that none of them accounts for. */
void layouts_read(Folder *folder);

/* The arrangements of files that ckptfs knows. */
#pragma once

#include "reshard/scan/checkpoint.h"

/* One file a tensor-parallel rank, named by the family's patterns or listed by a descriptor. */
extern const Layout ranks_layout;

/* What a descriptor of DeepSpeed's inference engine lists. */
extern const Layout inference_layout;

/* DeepSpeed's ZeRO 3, whose model files hold no weights. */
extern const Layout zero3_layout;

/* Hugging Face's; see hf.h. */
extern const Layout hf_layout;

/* NULL if there is none. */
const Layout *layout_named(const char *name);

/* Lets the first layout that recognises anything add its checkpoints to the folder. Opens no shard. */
void layouts_find(Folder *folder);

/* Reads them, and refuses a shard or a descriptor of shards that none of them accounts for. */
void layouts_read(Folder *folder);

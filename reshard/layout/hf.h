/* Hugging Face's folders: config.json beside whole tensors, in one file or in several with an index. */
#pragma once

#include "reshard/view/plan.h"

/* Refuses if the folder looks like one of them, saying why it was not taken for a checkpoint. */
void hf_refuse_passed_over(Arena *arena, const Folder *folder);

/* The layout's place(): safetensors, or one DeepSpeed file a rank if the view names `mp` and no `as`. */
void hf_place(Plan *plan);

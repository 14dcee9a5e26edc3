/* What a file's name alone says to the loaders. */
#pragma once

#include <stdbool.h>

/* The files that name a folder's newest tag. Of several in one folder, the first counts. */
enum { TRACKER_TRAIN_STATE, TRACKER_ITERATION, TRACKER_LATEST, TRACKER_COUNT };
extern const char *const tracker_names[TRACKER_COUNT];

/* The file in which accelerate saves a whole model under FSDP. */
#define FSDP_WHOLE_FILE "pytorch_model_fsdp.bin"

bool is_tracker_name(const char *name);

/* Whose loader reads weights or optimizer state from a file or folder of this name. */
typedef enum { LOADER_NONE, LOADER_DEEPSPEED, LOADER_MEGATRON, LOADER_META, LOADER_TRANSFORMERS } Loader;

Loader loader_of_name(const char *name);

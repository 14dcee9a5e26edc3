/* adapter_config.json. */
#pragma once

#include "reshard/store/folder.h"

typedef struct {
    const char *path;  /* among the folder's neighbours */
    const char *label; /* for messages */
    const Object *content;
    const struct ModuleValues *ranks;
    const struct ModuleValues *alphas;
} AdapterConfig;

/* Reads the one in the folder or, for a trainer's shards, in the folder above. Refuses a setting that is not
 * known to leave the merge a plain sum. */
AdapterConfig adapter_config_read(Folder *folder);

/* Whether a setting is there, and is neither null, false, zero nor empty. */
bool adapter_config_has(const AdapterConfig *config, const char *key);

/* What the module's product is multiplied by. Refuses unless its `rank` is the one configured. */
float adapter_config_scale(const AdapterConfig *config, const char *module, int64_t rank);

/* Whether ensure_weight_tying took effect. PEFT heeds it only for modules whose last word is in `words`. */
bool adapter_config_ties(const AdapterConfig *config, const char *words);

/* Whether the tensor is in one of modules_to_save, which PEFT trains as copies. */
bool adapter_config_copies(Arena *arena, const AdapterConfig *config, const char *tensor);

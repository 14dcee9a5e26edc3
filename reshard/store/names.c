#include "reshard/store/names.h"

#include <string.h>

#include "reshard/base/pattern.h"

const char *const tracker_names[TRACKER_COUNT] = {
    [TRACKER_TRAIN_STATE] = "latest_train_state.pt",
    [TRACKER_ITERATION] = "latest_checkpointed_iteration.txt",
    [TRACKER_LATEST] = "latest",
};

static const struct {
    Loader loader;
    const char *pattern;
} shard_patterns[] = {
    {LOADER_DEEPSPEED, "*mp_rank_{rank}_(model|optim)_states.pt"},
    {LOADER_DEEPSPEED, "layer_{layer}-*model_states.pt"},
    {LOADER_MEGATRON, "mp_rank_{rank}"},
    {LOADER_MEGATRON, "mp_rank_{rank}_{stage}"},
    {LOADER_MEGATRON, "mp_rank_{rank}_{stage}_{expert}"},
    {LOADER_MEGATRON, "*.distcp"},
    {LOADER_META, "consolidated.{rank}.pth"},
    {LOADER_TRANSFORMERS, "model.safetensors(|.index.json)"},
    {LOADER_TRANSFORMERS, "model-{part}-of-{parts}.safetensors"},
    {LOADER_TRANSFORMERS, "pytorch_model.bin(|.index.json)"},
    {LOADER_TRANSFORMERS, "pytorch_model-{part}-of-{parts}.bin"},
};

bool is_tracker_name(const char *name)
{
    for (size_t i = 0; i < TRACKER_COUNT; i++)
        if (!strcmp(name, tracker_names[i]))
            return true;
    return false;
}

Loader loader_of_name(const char *name)
{
    /* Hidden files are the leftovers of editors, downloads and other systems. */
    for (size_t i = 0; i < COUNT_OF(shard_patterns) && *name != '.'; i++)
        if (pattern_match(shard_patterns[i].pattern, name, NULL))
            return shard_patterns[i].loader;
    return LOADER_NONE;
}

/* How a run of layers is divided along a pipeline.
 *
 * The layers form pp x vpp consecutive model chunks, which are assigned to the stages in turn. With pp=2 and
 * vpp=2:
 *
 *     model chunk      0    1    2    3
 *     stage            0    1    0    1
 *     virtual stage    0    0    1    1
 */
#pragma once

#include "reshard/options/options.h"

typedef struct {
    int pp, vpp;
    const int *bounds; /* each model chunk's first layer, then the count of layers; a chunk may be empty */
} Stages;

/* Model chunks as equal as can be, the longer ones first. */
Stages stages_even(Arena *arena, int layers, int pp, int vpp);

/* The view's stages=; else the source's, if the sizes are the same; else the even split. Refuses bounds that
 * do not fit the sizes or the source's layers. `label` names the checkpoint. */
Stages stages_of_view(Arena *arena, const View *view, const Stages *source, int pp, int vpp,
                      const char *label);

/* The model chunk that holds a layer, which must be one of theirs. */
int stages_find(const Stages *stages, int layer);

bool stages_equal(const Stages *a, const Stages *b);

/* As stages= spells them: "0:3:6". */
const char *stages_text(Arena *arena, const Stages *stages);

static inline int stages_model_chunks(const Stages *stages)
{
    return stages->pp * stages->vpp;
}

static inline int stages_layers(const Stages *stages)
{
    return stages->bounds[stages_model_chunks(stages)];
}

static inline int stages_model_chunk(const Stages *stages, int stage, int virtual_stage)
{
    return virtual_stage * stages->pp + stage;
}

static inline int stages_length(const Stages *stages, int model_chunk)
{
    return stages->bounds[model_chunk + 1] - stages->bounds[model_chunk];
}

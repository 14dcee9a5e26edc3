/* The files of DeepSpeed's PipelineModule. The model is a list of layers, each with one file a
 * tensor-parallel rank; those that are plain functions have none. Each stage has engine files of its own.
 *
 *     position    0          1        2        3        4       5
 *                 embedding  block    block    block    norm    head, tied to position 0
 *     weights     layer_00   layer_01 layer_02 layer_03 layer_04
 *     optimizer   |------- stage 0 --------|  |------- stage 1, and position 0 again -------|
 *
 * A param is named by its position and its key, as in "3.mlp.dense_h_to_4h.weight". Only optimizer state
 * depends on where the stages begin, and no file records that: spans.c works it out for the source,
 * split.c for a view.
 */
#pragma once

#include "reshard/layout/zero/zero.h"
#include "reshard/model/checkpoint.h"

extern const Reader pipeline_reader;
extern const Writer pipeline_writer;

/* ---- Within the layout ---- */

enum { MAX_POSITIONS = 1 << 16 };

typedef struct {
    int position;
    ShardSet *set;
    bool is_tied; /* it is a use of the tied module */
} Layer;

/* The run of layers that one stage holds. */
typedef struct {
    size_t begin, end; /* among the layers */
    bool has_tied;
} Span;

typedef struct {
    VECTOR(Layer) layers; /* by position */
    bool has_model_axis;  /* whether their names have the rank */
    ShardSet **stages;    /* the engine files; NULL if the folder has none */

    Span *spans;               /* the source's, by stage; NULL if they cannot be determined */
    const Layer *tied;         /* the first use of the tied module, if the spans show one */
    const char *tied_key;      /* its name under `tied_modules` */
    bool is_tied_known;        /* whether a NULL `tied` proves that there is none */
    const StageState **states; /* by stage; NULL without optimizer state, or if none is wanted */
} Pipeline;

const char *pipeline_layer_name(Arena *arena, const Pipeline *pipeline, int position, int rank, int mp);
const char *pipeline_engine_name(Arena *arena, int stage, int rank, int mp);

/* Sets the spans and the tied module. Refuses if optimizer state is wanted and they cannot be determined. */
void pipeline_find_spans(Checkpoint *checkpoint, Pipeline *pipeline);

/* The spans of a view's stages, and the tied module that they go by. */
typedef struct {
    const Span *spans;
    const Layer *tied;
} Split;

Split pipeline_split(Plan *plan, const Pipeline *pipeline);

/* A stage's tensors, in the order and under the names of its PipelineModule. */
NamedParams pipeline_stage_params(Arena *arena, const Pipeline *pipeline, const Layer *tied,
                                  const Span *span);

/* The first layer with a tensor, or NULL. */
const Layer *pipeline_first_layer(const Pipeline *pipeline);

/* "mlp.dense_h_to_4h.weight" for "3.mlp.dense_h_to_4h.weight". */
static inline const char *name_in_layer(const Param *param)
{
    return strchr(param->name, '.') + 1;
}

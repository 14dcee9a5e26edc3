/* Passes: each makes a model of another, and reads no data. tree/planning.c runs them.
 *
 *     source  --its name map-->  canonical tensors and settings  --the target's name map-->  target
 *
 * A source with transformers' names needs no name map to become a Hugging Face folder.
 */
#pragma once

#include "reshard/base/doubts.h"
#include "reshard/model/model.h"
#include "reshard/rules/catalog.h"

/* Refuses if a setting would be lost, an essential one is unknown, or the tensors are not exactly those that
 * the settings call for. The params are put in `scratch`, which may be cleared after pass_target().
 *
 * Optimizer state follows its parameter. If the view keeps it, every param with state has master weights, and
 * the vocabulary keeps its padding: a job trains those rows, and they count in its loss. */
const Model *pass_canonical(Arena *arena, Arena *scratch, const Model *source, const View *view,
                            Doubts *doubts);
/* The tensors alone, for comparing them: no setting is checked or kept. `as` is for messages. */
const Model *pass_canonical_tensors(Arena *arena, const Model *source, const char *as);

/* Those of a model's settings that a conversion would lose or does not know, for people; NULL if it has none.
 */
const char *pass_unknown_settings(Arena *arena, const Model *model);

/* What a job of the view's target would have saved on one rank. Its settings are read back
 * by the target's own rules, and one that comes back changed is refused: the target cannot express it. */
const Model *pass_target(Arena *arena, const Model *canonical, const Catalog *catalog, const View *view);

/* Whether some wrapper has added to the names of the model's tensors. */
bool model_is_wrapped(Arena *arena, const Model *model);
/* A source whose names are transformers' own, as the Hugging Face model that its description says it is:
 * whole tensors under their bare names, with no optimizer state. Its family is the one that knows its type if
 * it is `to_convert` or to be quantized, else the catalog's `any`. `notices` gets what is left out. */
const Model *pass_unwrap(Arena *arena, const Model *source, const Catalog *catalog, const View *view,
                         bool to_convert, Strings *notices);

/* A Hugging Face model with a tensor for each expert, as save_pretrained() stores it. The model itself if it
 * has no stacks of experts, or no name map. */
const Model *pass_unstack_experts(Arena *arena, const Model *source);

/* Of a multimodal model whose type the family `any` lists, keeps the language model and its part of
 * config.json. Any other stays as it is. `model` has no cuts yet. */
void take_language_model(Arena *arena, Model *model, const Family *any, Strings *notices);

/* For a view with no as=: the model under its `view_names`, or the model itself if it has none. */
const Model *pass_dialect(Arena *arena, const Model *source, const View *view);

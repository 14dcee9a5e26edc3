/* What a source is, as a document for json_write(). Reads metadata only; docs/commands.md lists the fields.
 */
#pragma once

#include "reshard/format/object.h"
#include "reshard/tree/engine.h"

/* The tags, and the newest one in full. Why a mount of `view` would be refused is part of the document, so
 * this refuses only a source with no shards at all. */
Object *describe_source(Arena *arena, const Engine *engine, const View *view);

/* Only its "views". There are none if the source holds no model, or if `engine` is NULL. */
Object *describe_views(Arena *arena, const Engine *engine, const View *view);

/* The tree of one file of torch.save or safetensors. */
Object *describe_file(Arena *arena, const char *path);

/* ---- For both ---- */

/* Sets "dtype", and the shape under `key`. */
void describe_type(Arena *arena, Object *entry, const DType *dtype, const char *key, const Shape *shape);

/* NULL becomes null. */
void describe_text(Arena *arena, Object *entry, const char *key, const char *text);

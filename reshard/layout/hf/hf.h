/* Hugging Face's folders: config.json beside whole tensors, in one file or in several with an index. */
#pragma once

#include "reshard/model/checkpoint.h"
#include "reshard/plan/plan.h"

/* Opens a file of safetensors or of torch.save, as a set of the checkpoint. */
ShardSet *hf_open_file(Checkpoint *checkpoint, const char *file);

/* Adds the tensors of the folder's file, or of those in its index, and no more. Refuses if it has neither. */
void hf_read_weights(Checkpoint *checkpoint);

/* Turns the weights just read into floats of this type, or of the one that config.json names if it is NULL.
 * Takes their scales out of the model, and quantization_config out of the folder's configs. Does nothing
 * unless they are in FP8, MXFP4 or compressed-tensors; refuses a variant of these that it cannot undo. */
void hf_dequantize(Checkpoint *checkpoint, const DType *dtype);

/* For a view with quant=: sets the plan's codecs, and says so in config.json. */
void hf_plan_quantization(Plan *plan);

/* Adds the tensors that stand for a weight with a codec to a DICT. */
void hf_add_quantized(Arena *arena, const Plan *plan, const Param *param, Object *tensors);

extern const Reader hf_reader;
extern const Writer hf_writer;

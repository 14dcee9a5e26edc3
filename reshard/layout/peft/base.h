/* The model that an adapter belongs to. */
#pragma once

#include "reshard/layout/peft/config.h"
#include "reshard/model/model.h"

/* Patterns for what transformers calls the modules of a model, from the facts of its family. */
typedef struct {
    const char *nesting; /* a word that only says how a class nests the model */
    const char *head;
    const char *embedding;        /* of tokens */
    const char *usual_embedding;  /* one that, in a causal language model, goes with `usual_head` */
    const char *usual_head;       /* a name, not a pattern */
    const char *typed_embedding;  /* further ones, as MODEL_TYPE:NAME */
    const char *nested_embedding; /* of a language model inside another; it goes with `nested_head` */
    const char *nested_head;      /* a name */
    const char *tying;            /* the last word of a module for which PEFT heeds ensure_weight_tying */
    const char *conv1d;           /* a module */
} ModuleNames;

typedef struct {
    ModuleNames names;
    const char *path;        /* of its folder, absolute */
    const char *config_path; /* among the neighbours of the adapter's folder */
    const Model *model;      /* only its tensors, under the names that its files give them */
    const char *model_type;
    Map by_core_name;
    bool has_transposed_layers; /* some store [in, out], as transformers' Conv1D does */
} BaseModel;

/* Reads base=, or else the folder or the entry of the hub's cache that the config names. From then on
 * `folder` depends on the base, and is as closed as that is. One that is quantized is dequantized, or else
 * refused. */
BaseModel base_read(Folder *folder, const AdapterConfig *config);

/* The tensor that has this name in memory, where files may spell it otherwise; NULL if there is none. */
const Param *base_find(Arena *arena, const BaseModel *base, const char *name);

/* What transformers needs beside a model's weights: config.json, the tokenizer, and the like. Trainers leave
 * them beside the weights, in the folder above, or in a subfolder; config= names them elsewhere. */
#pragma once

#include "reshard/model/checkpoint.h"

typedef struct Description {
    const Neighbour *config;
    bool is_own; /* whether the checkpoint has a config.json, whatever config= says; a lone file has none */
    Strings companions; /* the paths of the other files, also among the neighbours */
    bool has_tokenizer;
} Description;

/* Whether the family's name map has the embedding and at least half of the tensors. */
bool name_map_fits(const Family *family, const Model *model);

/* Whether the tensors may have the names that transformers gives them, and not those of the family: it is one
 * that takes any model, and its name map is for other names. */
bool model_has_own_names(const Model *model);

/* The config.json of config=, or else the source's own; NULL if there is none. Opens no other file. */
const Neighbour *description_config(Folder *folder);

/* The neighbours of an Evidence in which facts see this file as config.json, and no other. */
const Map *config_alone(Arena *arena, const Neighbour *config);

/* Whether there is a config.json, and no family knows its model_type. */
bool description_is_unknown(Folder *folder);

/* NULL if there is no config.json. */
const Description *description_read(Folder *folder);

/* Of a model with an adapter merged in, given the paths of their configs among the folder's neighbours. Each
 * file is the one of config=, or else the adapter's, or else the base's. */
Description *description_read_adapted(Folder *folder, const char *adapter_config, const char *base_config);

/* Patterns of the files that transformers takes for parts of a tokenizer. */
extern const Strings tokenizer_files;

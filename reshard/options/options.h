/* What users type after -o, and the names of view folders. Parsing only: no file is looked at. */
#pragma once

#include "reshard/codec/codec.h"
#include "reshard/recipe/read.h"
#include "reshard/tensor/cut.h"

enum { MAX_RANKS = 4096, MAX_STAGES = 256, NAME_SIZE = 32, VIEW_NAME_SIZE = 2048 };

/* Of a Megatron view. */
typedef enum { VIEW_ANY_FORMAT, VIEW_TORCH, VIEW_TORCH_DIST } ViewFormat;

/* How a checkpoint is presented. Zero, NULL or "" means as in the source. A plain value. */
typedef struct {
    int mp, pp, vpp, ep, dp;
    int stages[MAX_STAGES + 1]; /* the first layer of each stage, then the count of layers */
    int stage_bounds;           /* how many of those were given */
    const DType *dtype;
    const Codec *quant;
    int bits, groups;    /* always set under a grouped codec */
    bool extra_grouping; /* likewise */
    bool drop_optimizer; /* also set by quant= and weights=master, and by as= unless it is kept */
    bool master_weights; /* then `dtype` is always set */
    bool merged_lora;    /* then `as` is always set */
    char as[NAME_SIZE];
    ViewFormat format;
    char dialect[NAME_SIZE];
} View;

static inline bool view_has_codec_for(const View *view, CodecUse use)
{
    return view->quant && view->quant->use == use;
}

/* What the source's files do not say. Zero or NULL means not given. */
typedef struct {
    const char *family;
    const char *rules; /* absolute */
    const char *qkv;   /* "blocks" or "interleaved" */
    int64_t heads, kv_heads;
    int64_t vocab, vocab_multiple;
    bool replicate_unknown;
    Replicas replicas;
    const char *config; /* absolute: a config.json, or its folder */
    const char *base;   /* absolute: the model that an adapter belongs to */
    Strings ignored;    /* settings that the user declares not to affect the result */
    bool strict;        /* whether a doubt is a refusal */
} SourceOptions;

typedef enum { IO_AUTO, IO_DIRECT, IO_CACHED } IoMode;

typedef struct {
    View view;
    bool has_view; /* whether any view option was given */
    SourceOptions source;
    RuntimeOptions runtime;
    bool no_crc;
    IoMode io;
    const char *save; /* absolute, or NULL */
    Strings mount;    /* ordinary mount options, as typed */
    uint64_t given;   /* for options_given() */
} Options;

/* Adds a comma-separated list to `options`, which starts zeroed. A backslash escapes a comma. Relative paths
 * are made absolute. Refuses an unknown option, naming the nearest known one. */
void options_parse(Arena *arena, Options *options, const char *list);

/* Call once after the last list: fills in defaults, and refuses options that contradict each other. */
void options_finish(Options *options);

/* Whether the option with this key, one of ckptfs's own, was typed. */
bool options_given(const Options *options, const char *key);

/* Parses a folder name such as "mp4-pp2-bf16". Fails with ENOENT if it does not have that form at all, and
 * with EINVAL if it has but is wrong. */
bool view_parse(const char *name, View *view, Error *error);

/* The one spelling of a view: equal views get equal names. "source" for a view that changes nothing. */
void view_name(const View *view, char name[VIEW_NAME_SIZE]);

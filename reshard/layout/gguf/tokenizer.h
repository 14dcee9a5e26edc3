/* A model's tokenizer, as llama.cpp wants it. Private to this folder. */
#pragma once

#include "reshard/format/gguf.h"
#include "reshard/model/tokenizer.h"
#include "reshard/plan/plan.h"

/* GGUF's numbers, which are SentencePiece's. */
typedef enum {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER,
    TOKEN_UNUSED,
    TOKEN_BYTE
} TokenType;

typedef struct {
    const char *text; /* NULL if no token has this id */
    TokenType type;
    float score;                      /* of pieces, the pair with the highest is merged first */
    uint32_t merges;                  /* that make it, in a tokenizer.json */
    bool strips_before, strips_after; /* an added token may take up the spaces beside it */
} VocabularyToken;

typedef struct {
    Arena *arena;
    Arena *scratch;
    Plan *plan;
    const char *file;        /* the one that holds the vocabulary */
    VocabularyToken *tokens; /* one for each row of the embedding */
    size_t count;
    Map by_text;

    const char *pre;    /* llama.cpp's name for how a byte-level tokenizer splits text; NULL for pieces */
    GgufList merges;    /* only with that */
    bool adds_space;    /* before the text; only for pieces */
    bool spaces_differ; /* it does not put that space wherever llama.cpp does */

    /* What the file puts around a text, unless it leaves that to tokenizer_config.json; or NULL. */
    bool has_template;
    const VocabularyToken *first, *last;
    const VocabularyToken *bos, *eos, *unknown; /* those that the file names, or NULL */
} Vocabulary;

/* ---- vocabulary.c ---- */

/* "tokenizer.json REASON, so as=gguf cannot ...; WAY OUT" */
_Noreturn void vocabulary_refuse(const Vocabulary *vocabulary, const char *format, ...) PRINTF_LIKE(2, 3);

/* Copies the text. Refuses an id that the embedding has no row for. */
VocabularyToken *vocabulary_set(Vocabulary *vocabulary, int64_t id, const char *text, TokenType type);

/* `token` is as transformers describes an added one: its content, and whether it is special. */
void vocabulary_add(Vocabulary *vocabulary, const Object *id, const Object *token);

void vocabulary_write(const Vocabulary *vocabulary, GgufList *keys);

/* ---- Each fills in a vocabulary that has only its first fields, or refuses ---- */

void vocabulary_read_json(Vocabulary *vocabulary, Source *file);
void vocabulary_read_pieces(Vocabulary *vocabulary, Source *file);

/* ---- tokenizer.c ---- */

/* Adds all the tokenizer's keys. */
void tokenizer_write(Plan *plan, GgufList *keys);

#include <fnmatch.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "reshard/layout/gguf/tokenizer.h"

/* What stands for a space in a piece. */
static const char SPACE_MARK[] = "\xe2\x96\x81";

/* The score of a piece that no merge makes. */
static const float NO_SCORE = -1e9F;

void vocabulary_refuse(const Vocabulary *vocabulary, const char *format, ...)
{
    char reason[sizeof(Error) / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    refuse("as=gguf cannot use the tokenizer: %s %s; if the model has another one, give config=PATH, a "
           "folder with that and its config.json",
           vocabulary->file, reason);
}

VocabularyToken *vocabulary_set(Vocabulary *vocabulary, int64_t id, const char *text, TokenType type)
{
    if (id < 0 || (uint64_t)id >= vocabulary->count)
        vocabulary_refuse(vocabulary,
                          "has a token with the id %" PRId64 ", but the model's embedding has %zu rows", id,
                          vocabulary->count);
    VocabularyToken *token = &vocabulary->tokens[id];
    const VocabularyToken *same = map_get(&vocabulary->by_text, text);
    if (same && same != token)
        vocabulary_refuse(vocabulary, "has the token '%.80s' twice, as %td and %" PRId64, text,
                          same - vocabulary->tokens, id);
    if (token->text)
        map_set(vocabulary->arena, &vocabulary->by_text, token->text, NULL);
    *token = (VocabularyToken){arena_strdup(vocabulary->arena, text), type, .score = NO_SCORE};
    map_set(vocabulary->arena, &vocabulary->by_text, text, token);
    return token;
}

void vocabulary_add(Vocabulary *vocabulary, const Object *id, const Object *token)
{
    const char *text = object_text(object_get(token, "content"));
    int64_t number;
    if (!text || !object_integer(id, &number) || number < 0)
        vocabulary_refuse(vocabulary, "or a file beside it lists an added token with no content or no id");
    if ((uint64_t)number >= vocabulary->count) {
        plan_notice(
            vocabulary->plan,
            "%s: the embedding has no rows for added tokens from the id %zu on, so this view leaves them out",
            vocabulary->plan->source->label, vocabulary->count);
        return;
    }
    VocabularyToken *own = &vocabulary->tokens[number];
    if (!own->text || strcmp(own->text, text) != 0)
        vocabulary_set(vocabulary, number, text, TOKEN_USER);
    own->strips_before = value_is_true(object_get(token, "lstrip"));
    own->strips_after = value_is_true(object_get(token, "rstrip"));

    /* Gemma lists runs of spaces as added tokens, but it is its merges that make them. */
    bool is_merged = !vocabulary->pre && own->merges && strstr(text, SPACE_MARK);
    bool is_special = value_is_true(object_get(token, "special")) || !fnmatch("<|*|>", text, 0);
    if (own->type != TOKEN_UNKNOWN && !is_merged)
        own->type = is_special ? TOKEN_CONTROL : TOKEN_USER;
}

/* llama.cpp looks for a user's token in the text itself, where the spaces are still spaces. */
static const char *spelling_of(const Vocabulary *vocabulary, size_t id)
{
    const VocabularyToken *token = &vocabulary->tokens[id];
    if (!token->text)
        return arena_printf(vocabulary->arena, "[PAD%zu]", id);
    if (vocabulary->pre || token->type != TOKEN_USER)
        return token->text;
    Buffer text = {0};
    const char *rest = token->text;
    for (const char *mark; (mark = strstr(rest, SPACE_MARK)); rest = mark + strlen(SPACE_MARK))
        buffer_printf(vocabulary->arena, &text, "%.*s ", (int)(mark - rest), rest);
    buffer_printf(vocabulary->arena, &text, "%s", rest);
    return text.items;
}

void vocabulary_write(const Vocabulary *vocabulary, GgufList *keys)
{
    Arena *arena = vocabulary->arena;
    GgufList texts = {.arena = arena}, types = {.arena = arena}, scores = {.arena = arena};
    for (size_t id = 0; id < vocabulary->count; id++) {
        const VocabularyToken *token = &vocabulary->tokens[id];
        const char *text = spelling_of(vocabulary, id);
        const VocabularyToken *same = map_get(&vocabulary->by_text, text);
        if (same && same != token)
            vocabulary_refuse(vocabulary, "has two tokens that llama.cpp would spell '%.80s'", text);
        gguf_append_text(&texts, text);
        gguf_append_int(&types, (int32_t)(token->text ? token->type : TOKEN_UNUSED));
        gguf_append_float(&scores, token->text ? token->score : NO_SCORE);
    }
    gguf_add_value(
        keys, "tokenizer.ggml.model",
        facts_get(&vocabulary->plan->facts, vocabulary->pre ? "$byte_level_name" : "$pieces_name"));
    gguf_add_value(keys, "tokenizer.ggml.pre",
                   object_string(arena, vocabulary->pre ? vocabulary->pre : "default"));
    gguf_add_array(keys, "tokenizer.ggml.tokens", GGUF_STRING, &texts);
    gguf_add_array(keys, "tokenizer.ggml.token_type", GGUF_INT32, &types);
    if (vocabulary->pre) {
        gguf_add_array(keys, "tokenizer.ggml.merges", GGUF_STRING, &vocabulary->merges);
        return;
    }
    gguf_add_array(keys, "tokenizer.ggml.scores", GGUF_FLOAT32, &scores);
    gguf_add_value(keys, "tokenizer.ggml.add_space_prefix", object_bool(arena, vocabulary->adds_space));
}

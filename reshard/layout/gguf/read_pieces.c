/* SentencePiece's tokenizer.model. */
#include "pieces.pb-c.h"
#include "reshard/layout/gguf/tokenizer.h"

enum { BPE = 2 };

static void free_model(void *model)
{
    piece_model__free_unpacked(model, NULL);
}

/* The setting under which llama.cpp would split a text otherwise, or NULL. */
static const char *foreign_setting(const PieceModel *model)
{
    return model->trainer->model_type != BPE             ? "a model_type other than BPE"
           : !model->trainer->byte_fallback              ? "no byte_fallback"
           : model->trainer->treat_whitespace_as_suffix  ? "treat_whitespace_as_suffix"
           : model->normalizer->precompiled_charsmap.len ? "a normalization rule other than identity"
           : model->normalizer->remove_extra_whitespaces ? "remove_extra_whitespaces"
           : !model->normalizer->escape_whitespaces      ? "no escape_whitespaces"
                                                         : NULL;
}

static const VocabularyToken *piece_at(const Vocabulary *vocabulary, const PieceModel *model, int32_t id)
{
    return id >= 0 && (size_t)id < model->n_pieces ? &vocabulary->tokens[id] : NULL;
}

void vocabulary_read_pieces(Vocabulary *vocabulary, Source *file)
{
    Arena *arena = vocabulary->arena;
    const Recipe *bytes = recipe_source(arena, file);
    PieceModel *model =
        piece_model__unpack(NULL, recipe_size(bytes), (const uint8_t *)recipe_load(arena, bytes));
    if (model)
        arena_defer(arena, free_model, model);
    if (!model || !model->n_pieces || !model->trainer || !model->normalizer)
        vocabulary_refuse(vocabulary,
                          "is cut off, or is no SentencePiece model, and has no tokenizer.json beside it");
    if (foreign_setting(model))
        vocabulary_refuse(vocabulary, "has %s, so llama.cpp would split a text otherwise",
                          foreign_setting(model));

    for (size_t id = 0; id < model->n_pieces; id++) {
        const PieceModel__Piece *piece = model->pieces[id];
        const char *text =
            piece->text.len ? arena_copy(vocabulary->scratch, piece->text.data, piece->text.len) : "";
        if (!*text || strlen(text) != piece->text.len || piece->type < TOKEN_NORMAL ||
            piece->type > TOKEN_BYTE)
            vocabulary_refuse(vocabulary, "is damaged at its piece %zu", id);
        vocabulary_set(vocabulary, (int64_t)id, text, (TokenType)piece->type)->score = piece->score;
    }
    arena_clear(vocabulary->scratch);
    vocabulary->adds_space = model->normalizer->add_dummy_prefix;
    vocabulary->bos = piece_at(vocabulary, model, model->trainer->bos_id);
    vocabulary->eos = piece_at(vocabulary, model, model->trainer->eos_id);
    vocabulary->unknown = piece_at(vocabulary, model, model->trainer->unk_id);
}

/* tokenizer.json: byte-level BPE, or SentencePiece's BPE as transformers saves it.
 *
 * llama.cpp has its own code for each way to prepare and split a text, and a wrong one loads without a word.
 * So the file's steps must equal those of one of the target's `$tokenizers`. */
#include "reshard/format/text/json.h"
#include "reshard/layout/gguf/tokenizer.h"

/* ---- Its steps ---- */

static bool has_type(const Object *step, const char *type)
{
    return object_matches(object_get(step, "type"), type);
}

/* Appends a step, or those of a Sequence, which has them under `key`. */
static void flatten(Arena *arena, const Object *step, const char *key, Objects *steps)
{
    const Object *inner = object_get(step, key);
    if (has_type(step, "Sequence") && object_is_sequence(inner)) {
        FOR_EACH(each, inner->items)
            flatten(arena, *each, key, steps);
    } else if (!object_is_none(step)) {
        PUSH(arena, *steps, (Object *)step);
    }
}

/* Without what is switched off or changes no id, and with the defaults that older files leave out. */
static Object *essentials(Vocabulary *vocabulary, const Object *step)
{
    Arena *arena = vocabulary->arena;
    Facts *facts = &vocabulary->plan->facts;
    const char *harmless = object_text(facts_get(facts, "$harmless_in_steps"));
    const Object *defaults = object_find(facts_get(facts, "$defaults_of_steps"), object_get(step, "type"));
    Object *whole = defaults ? object_clone(arena, defaults, NULL) : object_container(arena, OBJECT_DICT);
    if (object_get(step, "merges"))
        object_set(arena, whole, "type", object_string(arena, "BPE"));
    if (object_is_mapping(step))
        object_update(arena, whole, step);
    Object *kept = object_container(arena, OBJECT_DICT);
    FOR_EACH(member, whole->members) {
        const char *text = object_text(member->value);
        if ((text ? *text != '\0' : value_is_true(member->value)) &&
            !pattern_match(harmless, object_text(member->key), NULL))
            object_put(arena, kept, member->key, member->value);
    }
    return kept;
}

static void identify(Vocabulary *vocabulary, const Object *root)
{
    Arena *arena = vocabulary->arena;
    Objects steps = {0};
    flatten(arena, object_get(root, "normalizer"), "normalizers", &steps);
    flatten(arena, object_get(root, "pre_tokenizer"), "pretokenizers", &steps);
    flatten(arena, object_get(root, "model"), "", &steps);
    Object *found = object_container(arena, OBJECT_LIST);
    FOR_EACH(step, steps)
        if (!has_type(*step, "NFC")) /* llama.cpp never applies it, and most text is in that form */
            object_append(arena, found, essentials(vocabulary, *step));
    FOR_EACH(known, facts_get(&vocabulary->plan->facts, "$tokenizers")->items) {
        if (!object_equal(object_get(*known, "steps"), found))
            continue;
        vocabulary->pre = object_text(object_get(*known, "pre"));
        vocabulary->adds_space = value_is_true(object_get(*known, "adds_space"));
        vocabulary->spaces_differ = value_is_true(object_get(*known, "spaces_differ"));
        return;
    }
    vocabulary_refuse(vocabulary,
                      "has a pre-tokenizer, normalizer or model that matches none of those that ckptfs knows "
                      "in llama.cpp: %.400s",
                      json_write_compact(arena, found));
}

/* ---- Its tokens ---- */

static void take_tokens(void *context, const Object *slice)
{
    Vocabulary *vocabulary = context;
    FOR_EACH(member, slice->members) {
        const char *text = object_text(member->key);
        int64_t id;
        if (!object_integer(member->value, &id) ||
            (id >= 0 && (uint64_t)id < vocabulary->count && vocabulary->tokens[id].text))
            vocabulary_refuse(vocabulary, "gives the token '%.80s' no id of its own", text);
        bool is_byte =
            !vocabulary->pre && strlen(text) == strlen("<0x00>") && pattern_match("<0x*>", text, NULL);
        vocabulary_set(vocabulary, id, text, is_byte ? TOKEN_BYTE : TOKEN_NORMAL);
    }
}

/* A merge is a pair, or in older files the two with a space between them. llama.cpp merges pieces by their
 * scores, so each gets the rank of its first merge. */
static void take_merges(void *context, const Object *slice)
{
    Vocabulary *vocabulary = context;
    Arena *scratch = vocabulary->scratch;
    FOR_EACH(merge, slice->items) {
        const char *left = object_text(*merge) ? object_text(*merge) : object_text(object_at(*merge, 0));
        const char *space = object_text(*merge) && *left ? strchr(left + 1, ' ') : NULL;
        const char *right = space ? space + 1 : object_text(object_at(*merge, 1));
        int size = space ? (int)(space - left) : left ? (int)strlen(left) : 0;
        VocabularyToken *made =
            left && right ? map_get(&vocabulary->by_text, arena_printf(scratch, "%.*s%s", size, left, right))
                          : NULL;
        if (!made)
            vocabulary_refuse(vocabulary, "has the merge %.80s, which makes no token",
                              json_write_compact(scratch, *merge));
        if (!made->merges++)
            made->score = -(float)vocabulary->merges.count;
        if (vocabulary->pre)
            gguf_append_text(&vocabulary->merges, arena_printf(scratch, "%.*s %s", size, left, right));
        else
            vocabulary->merges.count++;
    }
    arena_clear(scratch);
}

static bool is_normal(const Vocabulary *vocabulary, const char *text, size_t size)
{
    const VocabularyToken *token = map_find(&vocabulary->by_text, text, size);
    return token && token->type == TOKEN_NORMAL;
}

/* llama.cpp joins any two pieces that make a third, as SentencePiece does. */
static void check_merges_are_complete(const Vocabulary *vocabulary)
{
    for (const VocabularyToken *token = vocabulary->tokens; token < vocabulary->tokens + vocabulary->count;
         token++) {
        size_t size = token->type == TOKEN_NORMAL ? strlen(token->text) : 0;
        size_t pairs = 0;
        for (size_t split = 1; split < size; split++)
            pairs += is_normal(vocabulary, token->text, split) &&
                     is_normal(vocabulary, token->text + split, size - split);
        if (pairs > token->merges)
            vocabulary_refuse(vocabulary,
                              "does not merge every two pieces that make '%.80s', as llama.cpp would",
                              token->text);
    }
}

/* ---- What it puts around a text ---- */

static void read_template(Vocabulary *vocabulary, const Object *processor)
{
    const Object *parts = object_get(processor, "single");
    const VocabularyToken **place = &vocabulary->first;
    for (int64_t i = 0; object_at(parts, i); i++) {
        if (object_get(object_at(parts, i), "Sequence")) {
            place = &vocabulary->last;
            continue;
        }
        const Object *ids = object_get(object_find(object_get(processor, "special_tokens"),
                                                   object_path(object_at(parts, i), "SpecialToken.id")),
                                       "ids");
        int64_t id;
        if (*place || object_at(ids, 1) || !object_integer(object_at(ids, 0), &id) ||
            (uint64_t)id >= vocabulary->count)
            vocabulary_refuse(
                vocabulary,
                "has a post_processor that adds other than one known token before a text and one after it");
        *place = &vocabulary->tokens[id];
    }
}

static void read_post_processor(Vocabulary *vocabulary, const Object *root)
{
    Objects steps = {0};
    flatten(vocabulary->arena, object_get(root, "post_processor"), "processors", &steps);
    FOR_EACH(step, steps)
        if (has_type(*step, "TemplateProcessing"))
            read_template(vocabulary, *step);
        else if (!has_type(*step, "ByteLevel"))
            vocabulary_refuse(vocabulary, "has a post_processor of the type %s",
                              value_text(vocabulary->arena, object_get(*step, "type")));
    vocabulary->has_template = true;
}

/* ---- The file ---- */

void vocabulary_read_json(Vocabulary *vocabulary, Source *file)
{
    Arena *arena = vocabulary->arena;
    const Recipe *bytes = recipe_source(arena, file);
    JsonText rest = {recipe_load(arena, bytes), recipe_size(bytes)};
    JsonText merges = json_take_out(arena, &rest, "model", "merges");
    JsonText tokens = json_take_out(arena, &rest, "model", "vocab");
    const Object *root = json_read(arena, rest.text, rest.size, vocabulary->file);
    identify(vocabulary, root);
    if (!tokens.size || *tokens.text != '{' || !merges.size || *merges.text != '[')
        vocabulary_refuse(vocabulary, "has no model with a vocab and merges");
    json_read_slices(arena, tokens, arena_printf(arena, "a part of the vocab of %s", vocabulary->file),
                     take_tokens, vocabulary);
    json_read_slices(arena, merges, arena_printf(arena, "a part of the merges of %s", vocabulary->file),
                     take_merges, vocabulary);

    const char *unknown = object_text(object_path(root, "model.unk_token"));
    VocabularyToken *token = unknown ? map_get(&vocabulary->by_text, unknown) : NULL;
    if (token && !vocabulary->pre)
        token->type = TOKEN_UNKNOWN;
    vocabulary->unknown = token;
    const Object *added = object_get(root, "added_tokens");
    for (int64_t i = 0; object_at(added, i); i++)
        vocabulary_add(vocabulary, object_get(object_at(added, i), "id"), object_at(added, i));
    if (!vocabulary->pre)
        check_merges_are_complete(vocabulary);
    read_post_processor(vocabulary, root);
}

/* The tokenizer's keys: its vocabulary, and what the files beside that say of special tokens and of chats. */
#include "reshard/layout/gguf/tokenizer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "reshard/format/limits.h"
#include "reshard/format/utf8.h"

typedef struct {
    Vocabulary vocabulary;
    GgufList *keys;
    const Object *settings; /* tokenizer_config.json, or NULL */
    const Object *special;  /* special_tokens_map.json, or NULL */
} Tokenizer;

static bool is_switched_on(const Tokenizer *tokenizer, const char *key, bool usually)
{
    const Object *value = object_get(tokenizer->settings, key);
    return object_is_none(value) ? usually : value_is_true(value);
}

/* ---- The vocabulary ---- */

/* As in transformers, tokenizer.json comes first. */
static void read_vocabulary(Vocabulary *vocabulary)
{
    Source *json = tokenizer_file(vocabulary->plan->source, "tokenizer.json");
    Source *file = json ? json : tokenizer_file(vocabulary->plan->source, "tokenizer.model");
    if (!file)
        refuse("%s has no tokenizer.json or tokenizer.model, which as=gguf needs; give config=PATH, a folder "
               "with the model's config.json and its tokenizer; transformers saves a tokenizer.json from "
               "vocab.json and merges.txt",
               vocabulary->plan->source->label);
    vocabulary->file = source_name(file);
    if (source_stat(file)->st_size > MAX_JSON_BYTES)
        vocabulary_refuse(vocabulary, "is larger than the limit of %d bytes", MAX_JSON_BYTES);
    (json ? vocabulary_read_json : vocabulary_read_pieces)(vocabulary, file);
}

/* transformers would keep both tokens, and give the second an id that the model never saw. */
static void check_agreement(const Vocabulary *vocabulary, int64_t id, const char *text)
{
    const char *own = (uint64_t)id < vocabulary->count ? vocabulary->tokens[id].text : NULL;
    if (vocabulary->has_template && own && text && strcmp(own, text) != 0)
        refuse("%s has '%.80s' as its token %" PRId64
               ", and the tokenizer_config.json beside it has '%.80s'; make the two agree",
               vocabulary->file, own, id, text);
}

/* Older folders have added_tokens.json, which counts only without the list in tokenizer_config.json. */
static void read_added_tokens(Tokenizer *tokenizer)
{
    Vocabulary *vocabulary = &tokenizer->vocabulary;
    Arena *arena = vocabulary->arena;
    const Object *by_id = object_get(tokenizer->settings, "added_tokens_decoder");
    const Object *by_text =
        by_id ? NULL : tokenizer_json(arena, vocabulary->plan->source, "added_tokens.json");
    if (by_id && object_is_mapping(by_id))
        FOR_EACH(member, by_id->members) {
            char *end;
            int64_t id = strtoll(object_text(member->key), &end, 10);
            check_agreement(vocabulary, id, object_text(object_get(member->value, "content")));
            vocabulary_add(vocabulary, *end || end == object_text(member->key) ? NULL : object_int(arena, id),
                           member->value);
        }
    if (by_text && object_is_mapping(by_text))
        FOR_EACH(member, by_text->members) {
            Object *token = object_container(arena, OBJECT_DICT);
            object_set(arena, token, "content", member->key);
            if (!map_get(&vocabulary->by_text, object_text(member->key)))
                vocabulary_add(vocabulary, member->value, token);
        }
}

/* ---- Where llama.cpp differs ---- */

/* llama.cpp strips the spaces after added tokens only in a model of a certain name, which must have certain
 * tokens. It then does so for all, unless those say otherwise. */
static void settle_stripping(Tokenizer *tokenizer)
{
    Vocabulary *vocabulary = &tokenizer->vocabulary;
    const VocabularyToken *end = vocabulary->tokens + vocabulary->count;
    const Object *stripping = facts_get(&vocabulary->plan->facts, "$stripping");
    const Object *named = object_get(stripping, "tokens");
    bool strips = false;
    for (const VocabularyToken *token = vocabulary->tokens; token < end; token++)
        strips |= token->strips_after && object_is_mapping(named);
    if (strips)
        FOR_EACH(member, named->members)
            strips &= map_get(&vocabulary->by_text, value_text(vocabulary->arena, member->key)) != NULL;
    if (strips)
        gguf_add_value(tokenizer->keys, "general.name", object_get(stripping, "name"));

    for (const VocabularyToken *token = vocabulary->tokens; token < end; token++) {
        if (token->type < TOKEN_UNKNOWN || token->type > TOKEN_USER)
            continue;
        const Object *own = object_get(named, token->text);
        if (token->strips_before || token->strips_after != (strips && (!own || value_is_true(own)))) {
            plan_notice(vocabulary->plan,
                        "%s: llama.cpp treats the spaces beside some added tokens, such as %.80s, otherwise "
                        "than their lstrip and rstrip say",
                        vocabulary->file, token->text);
            return;
        }
    }
}

/* Some classes of transformers have steps of their own, whatever the file says. */
static void follow_class(Tokenizer *tokenizer)
{
    Vocabulary *vocabulary = &tokenizer->vocabulary;
    Plan *plan = vocabulary->plan;
    const char *class = object_text(object_get(tokenizer->settings, "tokenizer_class"));
    const char *pre = class ? object_text(object_get(facts_get(&plan->facts, "$class_splits"), class)) : NULL;
    bool has_own_prefix =
        class && pattern_match(object_text(facts_get(&plan->facts, "$prefix_classes")), class, NULL);
    if (has_own_prefix || !vocabulary->has_template)
        vocabulary->adds_space &= is_switched_on(tokenizer, "add_prefix_space", true);
    if (vocabulary->adds_space && (has_own_prefix || vocabulary->spaces_differ))
        plan_notice(plan,
                    "%s: llama.cpp puts a space before the text after every special token, and before a text "
                    "that starts with a space; this tokenizer does not always",
                    vocabulary->file);
    if (pre && (!vocabulary->pre || strcmp(pre, vocabulary->pre) != 0))
        plan_notice(plan,
                    "%s: llama.cpp will split a text as this file says, but transformers splits it as its "
                    "tokenizer_class %s does",
                    vocabulary->file, class);
}

/* ---- Special tokens ---- */

/* The one that the tokenizer's settings name for a role, such as "eos_token"; or NULL. */
static const VocabularyToken *named_token(const Tokenizer *tokenizer, const char *role)
{
    const Object *token = object_get(tokenizer->settings, role);
    token = object_is_none(token) ? object_get(tokenizer->special, role) : token;
    const char *text = object_text(token) ? object_text(token) : object_text(object_get(token, "content"));
    const VocabularyToken *found = text ? map_get(&tokenizer->vocabulary.by_text, text) : NULL;
    if (text && !found)
        plan_notice(tokenizer->vocabulary.plan,
                    "%s lacks '%.80s', which its settings name as the %s, so this view leaves that out",
                    tokenizer->vocabulary.file, text, role);
    return found;
}

/* The token at this place of a list of ids, where one id is a list too; or NULL. */
static const VocabularyToken *numbered_token(const Vocabulary *vocabulary, const Object *ids, int64_t place)
{
    const Object *item = object_is_sequence(ids) ? object_at(ids, place) : place ? NULL : ids;
    int64_t id;
    return object_integer(item, &id) && (uint64_t)id < vocabulary->count ? &vocabulary->tokens[id] : NULL;
}

static const VocabularyToken *first_of(const VocabularyToken *a, const VocabularyToken *b)
{
    return a ? a : b;
}

static void write_token(const Tokenizer *tokenizer, const char *role, const VocabularyToken *token)
{
    Arena *arena = tokenizer->vocabulary.arena;
    if (token)
        gguf_add_value(tokenizer->keys, arena_printf(arena, "tokenizer.ggml.%s_token_id", role),
                       object_int(arena, token - tokenizer->vocabulary.tokens));
}

/* A model may stop at several tokens, such as the end of a text and the end of a turn. */
static void write_stops(const Tokenizer *tokenizer, const VocabularyToken *eos, const Object *of_model)
{
    static const char *const roles[] = {"eos", "eot", "eom"};
    const Vocabulary *vocabulary = &tokenizer->vocabulary;
    const Object *generation =
        tokenizer_json(vocabulary->arena, vocabulary->plan->source, "generation_config.json");
    const Object *lists[] = {object_get(generation, "eos_token_id"), of_model};
    const VocabularyToken *stops[COUNT_OF(roles)] = {eos};
    for (size_t list = 0; list < COUNT_OF(lists); list++)
        for (int64_t place = 0; place == 0 || object_at(lists[list], place); place++) {
            const VocabularyToken *token = numbered_token(vocabulary, lists[list], place);
            size_t role = 0;
            while (role < COUNT_OF(roles) && stops[role] && stops[role] != token)
                role++;
            if (role < COUNT_OF(roles))
                stops[role] = token;
            else if (token)
                plan_notice(vocabulary->plan,
                            "%s: GGUF has room for three tokens to stop at, so llama.cpp may go on after the "
                            "token %td",
                            vocabulary->file, token - vocabulary->tokens);
        }
    for (size_t role = 0; role < COUNT_OF(roles); role++)
        write_token(tokenizer, roles[role], stops[role]);
    if (!stops[0])
        plan_notice(vocabulary->plan,
                    "%s: nothing names the token that ends a text, so llama.cpp will stop at one of its own "
                    "choice; put eos_token into tokenizer_config.json",
                    vocabulary->file);
}

static void write_special_tokens(const Tokenizer *tokenizer)
{
    const Vocabulary *vocabulary = &tokenizer->vocabulary;
    Arena *arena = vocabulary->arena;
    const Object *root = vocabulary->plan->model->evidence.root;
    const VocabularyToken *bos =
        first_of(first_of(vocabulary->first, named_token(tokenizer, "bos_token")),
                 first_of(vocabulary->bos, numbered_token(vocabulary, object_get(root, "bos_token"), 0)));
    const VocabularyToken *eos =
        first_of(first_of(vocabulary->last, named_token(tokenizer, "eos_token")),
                 first_of(numbered_token(vocabulary, object_get(root, "eos_token"), 0), vocabulary->eos));
    write_token(tokenizer, "bos", bos);
    write_stops(tokenizer, eos, object_get(root, "eos_token"));
    write_token(tokenizer, "unknown", first_of(named_token(tokenizer, "unk_token"), vocabulary->unknown));
    write_token(tokenizer, "padding", named_token(tokenizer, "pad_token"));

    bool adds_bos = vocabulary->has_template ? vocabulary->first != NULL
                                             : is_switched_on(tokenizer, "add_bos_token", true);
    bool adds_eos = vocabulary->has_template ? vocabulary->last != NULL
                                             : is_switched_on(tokenizer, "add_eos_token", false);
    gguf_add_value(tokenizer->keys, "tokenizer.ggml.add_bos_token", object_bool(arena, bos && adds_bos));
    gguf_add_value(tokenizer->keys, "tokenizer.ggml.add_eos_token", object_bool(arena, eos && adds_eos));
}

/* ---- Chat templates ---- */

/* As Python reads a text file, and without a byte order mark. */
static Object *read_text_file(Arena *arena, Source *source)
{
    const Recipe *file = recipe_source(arena, source);
    char *text = recipe_load(arena, file);
    utf8_refuse_wide(text, recipe_size(file), source_name(source));
    char *end = text;
    for (const char *next = text + utf8_mark_length(text, recipe_size(file)); *next; next++)
        if (next[0] != '\r' || next[1] != '\n')
            *end++ = *next;
    return object_bytes(arena, OBJECT_STRING, text, (size_t)(end - text));
}

static void write_chat_templates(const Tokenizer *tokenizer)
{
    Arena *arena = tokenizer->vocabulary.arena;
    const Plan *plan = tokenizer->vocabulary.plan;
    Source *file = tokenizer_file(plan->source, "chat_template.jinja");
    const Object *template =
        file ? read_text_file(arena, file) : object_get(tokenizer->settings, "chat_template");
    if (object_is_none(template))
        template = object_get(tokenizer_json(arena, plan->source, "chat_template.json"), "chat_template");
    if (object_text(template))
        gguf_add_value(tokenizer->keys, "tokenizer.chat_template", template);

    Strings names = {0};
    for (int64_t i = 0; object_at(template, i); i++) {
        const char *name = object_text(object_get(object_at(template, i), "name"));
        const Object *text = object_get(object_at(template, i), "template");
        if (!name || !object_text(text) || strings_contain(&names, name))
            vocabulary_refuse(&tokenizer->vocabulary,
                              "has chat templates beside it that do not each have a name and a text");
        PUSH(arena, names, name);
        gguf_add_value(tokenizer->keys,
                       strcmp(name, "default") ? arena_printf(arena, "tokenizer.chat_template.%s", name)
                                               : "tokenizer.chat_template",
                       text);
    }
}

void tokenizer_write(Plan *plan, GgufList *keys)
{
    Arena *arena = arena_child(keys->arena);
    size_t count = (size_t)facts_count(&plan->facts, "vocab");
    Tokenizer tokenizer = {
        {arena, arena_child(arena), plan, .tokens = NEW_ARRAY(arena, VocabularyToken, count), count,
         .merges.arena = arena},
        keys,
        tokenizer_json(arena, plan->source, "tokenizer_config.json"),
        tokenizer_json(arena, plan->source, "special_tokens_map.json"),
    };
    read_vocabulary(&tokenizer.vocabulary);
    read_added_tokens(&tokenizer);
    follow_class(&tokenizer);
    settle_stripping(&tokenizer);
    vocabulary_write(&tokenizer.vocabulary, keys);
    write_special_tokens(&tokenizer);
    write_chat_templates(&tokenizer);
    arena_clear(arena);
}

/* The embedding and the head, which a base may tie.
 *
 * PEFT adds each one's product to that layer's output alone, and trains modules_to_save as copies. So a
 * change to either one unties them. Its merge_and_unload() adds into the shared matrix, and so also changes
 * the other layer; the view is the model that was trained.
 */
#include "reshard/base/pattern.h"
#include "reshard/layout/peft/merging.h"

static const char TIES[] = "tie_word_embeddings";
static const char VOCABULARY[] = "vocab_size";

/* Of the model, or else of its language model. */
static const Object *setting(const Merging *merging, const char *key)
{
    const Object *own = object_get(merging->settings, key);
    return own ? own : object_get(object_get(merging->settings, "text_config"), key);
}

static void set_setting(Merging *merging, const char *key, Object *value)
{
    Object *text = object_get(merging->settings, "text_config");
    if (object_is_mapping(text))
        object_set(merging->arena, text, key, value);
    if (!object_is_mapping(text) || object_get(merging->settings, key) || !strcmp(key, TIES))
        object_set(merging->arena, merging->settings, key, value);
}

static bool is_head(const Merging *merging, const char *name)
{
    return pattern_match(merging->base.names.head, name, NULL) && !strpbrk(name, "0123456789");
}

static bool has_row_per_token(const Merging *merging, const Param *param)
{
    const Shape *shape = &param->value.pieces[0]->shape;
    int64_t tokens;
    return shape->axes == 2 && object_integer(setting(merging, VOCABULARY), &tokens) &&
           shape->size[0] == tokens;
}

static bool is_embedding(const Merging *merging, const Param *param)
{
    if (param->value.pieces[0]->shape.axes != 2 || is_head(merging, param->name))
        return false;
    return pattern_match(merging->base.names.embedding, param->name, NULL) ||
           (strstr(param->name, "emb") && has_row_per_token(merging, param));
}

/* Of several, the outermost. If no name identifies it, the adapter's change may. */
static Merged *find_embedding(const Merging *merging)
{
    Merged *found = NULL;
    FOR_EACH(tensor, merging->tensors)
        if (is_embedding(merging, tensor->source) &&
            (!found || strlen(tensor->source->name) < strlen(found->name)))
            found = tensor;
    FOR_EACH(tensor, merging->tensors)
        if (!found && tensor->change && (tensor->change->is_embedding || tensor->change->is_copy) &&
            !is_head(merging, tensor->name) && has_row_per_token(merging, tensor->source))
            found = tensor;
    return found;
}

static Merged *find_head(const Merging *merging)
{
    FOR_EACH(tensor, merging->tensors)
        if (is_head(merging, tensor->name))
            return tensor;
    return NULL;
}

static bool base_holds_head(const Merging *merging)
{
    FOR_EACH(param, merging->base.model->params)
        if (is_head(merging, (*param)->name))
            return true;
    return false;
}

/* A config leaves out the setting if it has its class's default, which mostly is to tie. Where the model's
 * and its language model's differ, the class decides which counts. */
static bool may_be_tied(const Merging *merging)
{
    const Object *own = object_get(merging->settings, TIES);
    const Object *text = object_get(object_get(merging->settings, "text_config"), TIES);
    return value_is_true(own) || value_is_true(text) || (!own && (!text || !base_holds_head(merging)));
}

Merged *head_add(Merging *merging, const char *name)
{
    const Merged *embedding = find_embedding(merging);
    if (!is_head(merging, name) || !embedding || !may_be_tied(merging) || find_head(merging))
        return NULL;
    Merged head = {name, embedding->source, embedding->source->value.pieces[0], NULL};
    PUSH(merging->arena, merging->tensors, head);
    return &merging->tensors.items[merging->tensors.count - 1];
}

/* ---- Untying ---- */

static bool is_trained_alone(const Merged *tensor)
{
    return tensor && tensor->change && (tensor->change->is_copy || tensor->change->tensors[ROLE_A]);
}

/* A whole matrix that is no copy is what both layers used. */
static void share_start(const Merged *from, Merged *to)
{
    bool is_shared = from->change && from->change->tensors[ROLE_WHOLE] && !from->change->is_copy;
    if (is_shared && !(to->change && to->change->tensors[ROLE_WHOLE]))
        to->start = from->start;
}

/* PEFT records the task or else the class, which need not be the one that saved the base. */
static const Object *trained_class(const Merging *merging)
{
    return object_get(object_get(merging->config.content, "auto_mapping"), "base_model_class");
}

static const Object *saved_class(const Merging *merging)
{
    return object_at(object_get(merging->settings, "architectures"), 0);
}

static bool is_causal(const Merging *merging)
{
    static const char classes[] = "*(ForCausalLM|LMHeadModel)";
    return object_matches(saved_class(merging), classes) || object_matches(trained_class(merging), classes) ||
           object_matches(object_get(merging->config.content, "task_type"), "CAUSAL_LM");
}

static bool class_is_headless(const Object *name)
{
    return object_matches(name, "*For(SequenceClassification|TokenClassification|QuestionAnswering)") ||
           (object_matches(name, "*Model") && !object_matches(name, "*Head*"));
}

static bool is_headless(const Merging *merging)
{
    return !is_causal(merging) && class_is_headless(saved_class(merging)) &&
           (!trained_class(merging) || class_is_headless(trained_class(merging)));
}

bool head_is_left_out(const Merging *merging, const char *name)
{
    return is_head(merging, name) && !find_head(merging) && !is_headless(merging);
}

static _Noreturn void refuse_tied(const Merging *merging, const Merged *tensor)
{
    refuse("%s changes %s apart from the tensors that %s ties to it, and ckptfs cannot untie this kind of "
           "model; merge it with PEFT",
           tensor->change->file, tensor->name, merging->base.config_path);
}

/* For an embedding that changes, while no file has or names its head. NULL if the model has none. */
static Merged *add_unnamed_head(Merging *merging, const Merged *embedding)
{
    const ModuleNames *names = &merging->base.names;
    if (is_headless(merging))
        return NULL;
    if (pattern_match(names->nested_embedding, embedding->name, NULL) &&
        (is_causal(merging) || object_matches(saved_class(merging), "*ForConditionalGeneration")))
        return head_add(merging, names->nested_head);
    const char *typed = arena_printf(merging->arena, "%s:%s", merging->base.model_type, embedding->name);
    if (!is_causal(merging) || !(pattern_match(names->usual_embedding, embedding->name, NULL) ||
                                 pattern_match(names->typed_embedding, typed, NULL)))
        refuse_tied(merging, embedding);
    return head_add(merging, names->usual_head);
}

/* In an encoder and decoder more than two layers are tied, the embeddings whatever the setting says. The
 * setting may also scale the logits. */
static void check_only_two_are_tied(const Merging *merging)
{
    if (!value_is_true(setting(merging, "is_encoder_decoder")))
        return;
    const Merged *embedding = find_embedding(merging);
    FOR_EACH(tensor, merging->tensors)
        if (is_trained_alone(tensor) &&
            (is_head(merging, tensor->name) ? may_be_tied(merging)
                                            : tensor == embedding || is_embedding(merging, tensor->source)))
            refuse_tied(merging, tensor);
}

static void settle_tie(Merging *merging)
{
    /* The head then follows the embedding, unless the adapter has tensors for it. */
    bool follows = adapter_config_ties(&merging->config, merging->base.names.tying);
    Merged *head = find_head(merging);
    if (!head && !follows && is_trained_alone(find_embedding(merging)))
        head = add_unnamed_head(merging, find_embedding(merging));
    if (!head)
        return;

    Merged *embedding = find_embedding(merging);
    bool is_added = head->source == embedding->source;
    if (is_added || value_is_true(setting(merging, TIES)) ||
        param_owner(head->source) == param_owner(embedding->source)) {
        share_start(embedding, head);
        share_start(head, embedding);
        if (follows && !is_trained_alone(head))
            *head = (Merged){head->name, head->source, embedding->start, embedding->change};
    }
    if (is_trained_alone(embedding) || is_trained_alone(head))
        set_setting(merging, TIES, object_bool(merging->arena, false));
    else if (is_added)
        merging->tensors.count--;
}

/* ---- Resizing ---- */

static bool is_head_bias(const Merging *merging, const char *name)
{
    Match match;
    return pattern_match("*.bias", name, &match) &&
           is_head(merging, pattern_fill(merging->arena, "*.weight", &match));
}

static void settle_shapes(Merging *merging)
{
    const Merged *embedding = find_embedding(merging);
    const Merged *head = find_head(merging);
    int64_t tokens = embedding ? embedding->start->shape.size[0] : 0;
    bool is_resized = embedding && tokens != embedding->source->value.pieces[0]->shape.size[0];
    FOR_EACH(tensor, merging->tensors) {
        Shape due = tensor->source->value.pieces[0]->shape;
        if (is_resized && (tensor == embedding || tensor == head || is_head_bias(merging, tensor->name)))
            due.size[0] = tokens;
        if (!shape_equal(&tensor->start->shape, &due))
            refuse("with the adapter %s would be %s, but %s needs %s; give the model that the adapter was "
                   "trained on as base=",
                   tensor->name, shape_text(merging->arena, &tensor->start->shape), merging->base.path,
                   shape_text(merging->arena, &due));
    }
    if (is_resized)
        set_setting(merging, VOCABULARY, object_int(merging->arena, tokens));
}

void head_settle(Merging *merging)
{
    if (find_embedding(merging))
        check_only_two_are_tied(merging);
    if (find_embedding(merging) && may_be_tied(merging))
        settle_tie(merging);
    settle_shapes(merging);
}

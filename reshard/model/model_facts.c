/* Evaluating a family's facts over a model. */
#include "reshard/model/model.h"

static void list_tensors(Arena *arena, const Model *model, bool as_wholes, Evidence *evidence)
{
    evidence->tensors.items = NEW_ARRAY(arena, NamedTensor, model->params.count);
    evidence->tensors.count = 0;
    FOR_EACH(param, model->params) {
        const Sharded *value = &(*param)->value;
        const Logical *tensor = as_wholes ? value->whole : value->pieces ? value->pieces[0] : NULL;
        if (tensor)
            evidence->tensors.items[evidence->tensors.count++] = (NamedTensor){(*param)->name, tensor};
    }
}

static const Object *with_args(Arena *arena, const Object *saved, Object *args)
{
    Object *root = object_update(arena, object_container(arena, OBJECT_DICT), saved);
    object_set(arena, root, "args", args);
    return root;
}

void model_collect_evidence(Arena *arena, Model *model)
{
    model->evidence.supplied = NULL;
    if (model->templates.sets.count) {
        const Shard *first = model->templates.sets.items[0]->shards;
        model->evidence.root =
            model->args ? with_args(arena, first->graph.root, model->args) : first->graph.root;
        model->evidence.shard = first->file;
    }
    list_tensors(arena, model, false, &model->evidence);
}

static void give_sizes(Facts *facts, const char *prefix, const Grid *sizes)
{
    for (OptionKey key = KEY_MP; key <= KEY_DP; key++)
        facts_give_count(facts, arena_printf(facts->arena, "%s%s", prefix, key_names[key]),
                         grid_size(sizes, key));
}

Object *model_option(Arena *arena, const Model *model, OptionKey key)
{
    const SourceOptions *options = model->options;
    if (key == KEY_QKV)
        return options->qkv ? object_string(arena, options->qkv) : NULL;
    const int64_t counts[NO_KEY] = {[KEY_HEADS] = options->heads,
                                    [KEY_KV_HEADS] = options->kv_heads,
                                    [KEY_VOCAB] = options->vocab,
                                    [KEY_VOCAB_MULTIPLE] = options->vocab_multiple};
    return counts[key] ? object_int(arena, counts[key]) : NULL;
}

static Facts make_facts(Arena *arena, const Model *model, const Family *family, const Grid *sizes,
                        OptionKey left_out)
{
    Facts facts = {.arena = arena, .definitions = &family->facts, .evidence = &model->evidence};
    give_sizes(&facts, "", sizes);
    give_sizes(&facts, "source_", &model->sizes);
    FOR_EACH(fact, model->given->members)
        facts_give(&facts, object_text(fact->key), fact->value);
    for (OptionKey key = KEY_QKV; key <= KEY_VOCAB_MULTIPLE; key++)
        if (key != left_out)
            facts_give(&facts, key_names[key], model_option(arena, model, key));
    return facts;
}

Facts model_facts(Arena *arena, const Model *model)
{
    return make_facts(arena, model, model->family, &model->sizes, NO_KEY);
}

Facts model_facts_for(Arena *arena, const Model *model, const Family *family, const Grid *sizes)
{
    return make_facts(arena, model, family, sizes, NO_KEY);
}

Facts model_facts_without(Arena *arena, const Model *model, OptionKey key)
{
    return make_facts(arena, model, model->family, &model->sizes, key);
}

Facts model_facts_of_wholes(Arena *arena, const Model *model)
{
    Evidence *evidence = arena_copy(arena, &model->evidence, sizeof *evidence);
    list_tensors(arena, model, true, evidence);
    Facts facts = model_facts(arena, model);
    facts.evidence = evidence;
    return facts;
}

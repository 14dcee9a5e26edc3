#include "reshard/report/suggest.h"

#include "reshard/model/description.h"
#include "reshard/model/masters.h"
#include "reshard/model/wrappers.h"
#include "reshard/pass/pass.h"
#include "reshard/tree/planning.h"

typedef struct {
    Arena *arena;
    const Checkpoint *checkpoint;
    Object *list;
} Suggester;

typedef struct {
    Arena *scratch;
    const Checkpoint *checkpoint;
    const char *options;
    bool is_sound;
} Trial;

static void plan_view(void *argument)
{
    Trial *trial = argument;
    Options *options = NEW(trial->scratch, Options);
    options_parse(trial->scratch, options, trial->options);
    options_finish(options);
    trial->is_sound = !plan_make(trial->scratch, trial->checkpoint, &options->view, "/")->doubts.count;
}

static bool is_sound(const Suggester *suggester, const char *options)
{
    Trial trial = {arena_child(suggester->arena), suggester->checkpoint, options, false};
    Error error;
    attempt_nested(plan_view, &trial, &error);
    arena_clear(trial.scratch);
    return trial.is_sound;
}

static void add(Suggester *suggester, const char *purpose, const char *options)
{
    Arena *arena = suggester->arena;
    Object *entry = object_container(arena, OBJECT_DICT);
    object_set(arena, entry, "purpose", object_string(arena, purpose));
    object_set(arena, entry, "options", object_string(arena, options));
    object_append(arena, suggester->list, entry);
}

static bool add_if_sound(Suggester *suggester, const char *purpose, const char *options)
{
    bool sound = is_sound(suggester, options);
    if (sound)
        add(suggester, purpose, options);
    return sound;
}

/* The size in bytes of the largest floating tensor's type; 0 if there is none. */
static int main_width(const Model *model)
{
    const DType *dtype = model_main_type(model);
    return dtype ? dtype->size : 0;
}

/* Whether its files are already arranged as this target of as= would write them. */
static bool has_layout_of(const Checkpoint *checkpoint, const char *target)
{
    return family_has_layout(catalog_find_target(checkpoint->folder->site->catalog, target),
                             checkpoint->reader->layout);
}

static void suggest_for_serving(Suggester *suggester)
{
    const Checkpoint *checkpoint = suggester->checkpoint;
    const Model *model = &checkpoint->model;
    const char *purpose = "open it in transformers";
    if (checkpoint->reader->adapter ||
        (model->params.count && name_is_of_peft(model->params.items[0]->name))) {
        add(suggester, "merge it into its base", "lora=merge");
    } else if (has_layout_of(checkpoint, "hf") && !model_is_wrapped(suggester->arena, model)) {
        return;
    } else if (add_if_sound(suggester, purpose, "as=hf")) {
        if (main_width(model) == 2 && model_has_masters(model))
            add(suggester, "the same with fp32 master weights", "as=hf,weights=master");
    } else if (!model->description && !model->options->config &&
               (model_has_own_names(model) || family_is_hugging_face(model->family)) &&
               model->sizes.mp == 1) {
        add(suggester, purpose, "as=hf,config=BASE_MODEL");
    }
}

Object *suggest_views(Arena *arena, const Checkpoint *checkpoint, bool converts)
{
    Suggester suggester = {arena, checkpoint, object_container(arena, OBJECT_LIST)};
    const Model *model = &checkpoint->model;
    if (converts)
        suggest_for_serving(&suggester);
    if (checkpoint->reader->adapter)
        return suggester.list;
    if (model->sizes.dp > 1 || (checkpoint->optimizer && !strcmp(checkpoint->optimizer, "ZeRO")))
        add_if_sound(&suggester, "resume on another number of GPUs",
                     arena_printf(arena, "dp=%d", 2 * model->sizes.dp));
    if (!add_if_sound(&suggester, "load it at another tensor-parallel size",
                      arena_printf(arena, "mp=%d", 2 * model->sizes.mp)) &&
        model->sizes.mp > 1)
        add_if_sound(&suggester, "load it on one GPU", "mp=1");
    if (converts && !has_layout_of(checkpoint, "megatron"))
        add_if_sound(&suggester, "load it in Megatron-LM", "as=megatron");
    if (main_width(model) > 2)
        add_if_sound(&suggester, "halve its size",
                     checkpoint->optimizer ? "dtype=bf16,optimizer=drop" : "dtype=bf16");
    return suggester.list;
}

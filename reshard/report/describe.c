#include "reshard/report/describe.h"

#include "reshard/report/suggest.h"
#include "reshard/report/survey.h"
#include "reshard/tree/newest/steps.h"
#include "reshard/tree/planning.h"
#include "reshard/tree/unread.h"

void describe_text(Arena *arena, Object *entry, const char *key, const char *text)
{
    object_set(arena, entry, key, text ? object_string(arena, text) : object_none(arena));
}

void describe_type(Arena *arena, Object *entry, const DType *dtype, const char *key, const Shape *shape)
{
    describe_text(arena, entry, "dtype", dtype->name);
    Object *sizes = object_add(arena, entry, key, OBJECT_LIST);
    for (int64_t axis = 0; axis < shape->axes; axis++)
        object_append(arena, sizes, object_int(arena, shape->size[axis]));
}

/* ---- One checkpoint ---- */

static bool has_whole(const Param *param)
{
    return param->value.whole && (param->cut != &cut_unknown || param->ranks == 1);
}

static Object *describe_param(Arena *arena, const Param *param)
{
    Object *entry = object_container(arena, OBJECT_DICT);
    describe_text(arena, entry, "name", param->name);
    if (has_whole(param))
        describe_type(arena, entry, param->value.whole->dtype, "shape", &param->value.whole->shape);
    if (param->cut == &cut_unknown || !param->value.whole)
        describe_type(arena, entry, param->value.pieces[0]->dtype, "rank_shape",
                      &param->value.pieces[0]->shape);
    describe_text(arena, entry, "rule", param->cut != &cut_unknown ? cut_text(arena, param->cut) : NULL);
    if (param->rule)
        describe_text(arena, entry, "rule_at", param->rule->place);
    if (param->tied)
        describe_text(arena, entry, "tied_to", param->tied->name);
    return entry;
}

static void describe_model(Arena *arena, Object *entry, const Model *model)
{
    Object *tensors = object_container(arena, OBJECT_LIST);
    int64_t parameters = 0;
    bool counted = true;
    FOR_EACH(each, model->params) {
        const Param *param = *each;
        if (!param->value.whole && !(param->value.pieces && param->value.pieces[0]))
            continue;
        object_append(arena, tensors, describe_param(arena, param));
        counted = counted && has_whole(param) &&
                  (param->tied || !__builtin_add_overflow(
                                      parameters, shape_elements(&param->value.whole->shape), &parameters));
    }
    object_set(arena, entry, "parameters",
               counted && parameters ? object_int(arena, parameters) : object_none(arena));
    object_set(arena, entry, "tensors", tensors);
}

static void describe_facts(Arena *arena, Object *entry, Checkpoint *checkpoint)
{
    static const char *const shown[] = {"qkv", "heads", "kv_heads", "vocab", "vocab_multiple"};
    Object *facts = object_add(arena, entry, "facts", OBJECT_DICT);
    for (size_t i = 0; i < COUNT_OF(shown); i++) {
        Object *value = facts_get(&checkpoint->facts, shown[i]);
        int64_t count;
        if (object_integer(value, &count))
            object_set(arena, facts, shown[i], object_int(arena, count));
        else if (object_text(value))
            object_set(arena, facts, shown[i], value);
    }
}

static Object *describe_checkpoint(Arena *arena, Checkpoint *checkpoint, const View *view, bool understood)
{
    Object *entry = object_container(arena, OBJECT_DICT);
    describe_text(arena, entry, "family", checkpoint->model.family ? checkpoint->model.family->name : NULL);
    describe_text(arena, entry, "layout", checkpoint->reader->layout);
    Object *grid = object_add(arena, entry, "sizes", OBJECT_DICT);
    for (OptionKey key = KEY_MP; key <= KEY_DP; key++)
        object_set(arena, grid, key_names[key], object_int(arena, grid_size(&checkpoint->model.sizes, key)));
    describe_text(arena, entry, "optimizer", checkpoint->optimizer);
    if (understood) {
        describe_facts(arena, entry, checkpoint);
        Object *valid = object_add(arena, entry, "valid_mp", OBJECT_LIST);
        int *sizes = NEW_ARRAY(arena, int, MAX_RANKS);
        for (size_t i = 0, count = plan_valid_sizes(arena, checkpoint, view, sizes); i < count; i++)
            object_append(arena, valid, object_int(arena, sizes[i]));
    }
    describe_model(arena, entry, &checkpoint->model);
    return entry;
}

/* ---- The source ---- */

typedef struct {
    Arena *arena;
    const Site *site;
    const View *view;
    const char *tag;
    const Folder *folder;
    Strings notices;
    Doubts doubts;
} Inspection;

static void find_newest(void *argument)
{
    Inspection *inspection = argument;
    Arena *arena = inspection->arena;
    const char *newest = survey_newest(arena, inspection->site);
    inspection->tag = newest ? newest : inspection->tag;
    if (survey_is_inner_model(arena, inspection->site, newest))
        PUSH(arena, inspection->notices,
             arena_printf(arena, "this describes %s/, which lies inside a model that ckptfs does not know",
                          newest));
}

static void require_one_model(void *argument)
{
    const Inspection *inspection = argument;
    step_require_one_model(inspection->arena, survey_list(inspection->arena, inspection->site, ""),
                           inspection->tag);
}

static void require_cuts(void *argument)
{
    const Inspection *inspection = argument;
    FOR_EACH(checkpoint, inspection->folder->checkpoints)
        model_require_cuts(inspection->arena, &(*checkpoint)->model);
}

/* What a mount does before it detaches: it plans the view, and lays out one shard. */
static void try_view(void *argument)
{
    Inspection *inspection = argument;
    Arena *arena = inspection->arena;
    Doubts *doubts = &inspection->doubts;
    FOR_EACH(checkpoint, inspection->folder->checkpoints) {
        const Plan *plan = plan_make(arena, *checkpoint, inspection->view, inspection->folder->path);
        FOR_EACH(notice, plan->notices)
            PUSH(arena, inspection->notices, *notice);
        FOR_EACH(doubt, plan->doubts)
            doubts_add(arena, doubts, "%s", *doubt);
        unread_doubt(arena, inspection->folder, inspection->view, plan, doubts);
        unread_doubt_around(arena, inspection->folder, plan, doubts);
        FOR_EACH(file, plan->files) {
            if (file->rank) {
                file->build(arena, file);
                break;
            }
        }
    }
}

Object *describe_source(Arena *arena, const Engine *engine, const View *view)
{
    const Site *site = survey_site(engine);
    Strings tags = survey_tags(arena, site);
    Inspection inspection = {arena, site, view, .tag = tags.items[tags.count - 1]};
    const char *refusal = refusal_of(arena, find_newest, &inspection);

    Survey survey = survey_tag(arena, site, inspection.tag, !view->drop_optimizer);
    refusal = refusal ? refusal : survey.problem;
    if (survey.problem && !view->drop_optimizer) {
        Survey weights = survey_tag(arena, site, inspection.tag, false);
        survey = weights.problem ? survey : weights;
    }
    inspection.folder = survey.folder;
    inspection.doubts = survey.folder->doubts;
    const char *several = refusal_of(arena, require_one_model, &inspection);
    if (several && !*view->as)
        PUSH(arena, inspection.notices, arena_printf(arena, "as= needs one model: %s", several));
    refusal = refusal || !*view->as ? refusal : several;
    refusal = refusal ? refusal : refusal_of(arena, try_view, &inspection);
    const char *uncovered = refusal ? NULL : refusal_of(arena, require_cuts, &inspection);
    if (uncovered)
        PUSH(arena, inspection.notices, arena_printf(arena, "mp= cannot change: %s", uncovered));
    Error error;
    if (!refusal && site->options->source.strict && inspection.doubts.count &&
        !doubt_raise(true, &error, "%s", inspection.doubts.items[0]))
        refusal = error.message;

    Object *report = object_container(arena, OBJECT_DICT);
    describe_text(arena, report, "source", site->root);
    Object *listed = object_add(arena, report, "tags", OBJECT_LIST);
    FOR_EACH(tag, tags)
        object_append(arena, listed, object_string(arena, **tag ? *tag : "."));
    describe_text(arena, report, "newest", *inspection.tag ? inspection.tag : ".");
    object_set(arena, report, "bytes", object_int(arena, (int64_t)survey_bytes(&survey)));
    describe_text(arena, report, "refusal", refusal);
    object_set(arena, report, "notices", object_strings(arena, &inspection.notices));
    object_set(arena, report, "doubts", object_strings(arena, &inspection.doubts));
    Object *checkpoints = object_add(arena, report, "checkpoints", OBJECT_LIST);
    FOR_EACH(checkpoint, survey.folder->checkpoints)
        object_append(arena, checkpoints, describe_checkpoint(arena, *checkpoint, view, !survey.problem));
    const Folder *folder = survey.folder;
    bool is_adapter = folder->checkpoints.count && folder->checkpoints.items[0]->reader->adapter;
    bool suggests = (!refusal || is_adapter) && !site->options->has_view;
    /* as= would show the model at the root, and not the tag that is described here. */
    bool converts = suggests && !several && !survey_is_inner_model(arena, site, inspection.tag);
    object_set(arena, report, "views",
               suggests ? suggest_views(arena, folder->checkpoints.items[0], converts)
                        : object_container(arena, OBJECT_LIST));
    return report;
}

typedef struct {
    Arena *arena;
    const Engine *engine;
    const View *view;
    Object *views;
} ViewSearch;

static void find_views(void *argument)
{
    ViewSearch *search = argument;
    search->views = object_get(describe_source(search->arena, search->engine, search->view), "views");
}

Object *describe_views(Arena *arena, const Engine *engine, const View *view)
{
    ViewSearch search = {arena, engine, view, object_container(arena, OBJECT_LIST)};
    if (engine)
        refusal_of(arena, find_views, &search);
    return search.views;
}

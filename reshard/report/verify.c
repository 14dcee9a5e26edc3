/* One source on its own. The model's tensors are read whole, which compares their replicas; then each file
 * is gone through for what that has left, such as optimizer state. */
#include "reshard/report/verify.h"

#include "reshard/base/log.h"
#include "reshard/model/extras.h"
#include "reshard/plan/quantize.h"
#include "reshard/report/files.h"
#include "reshard/report/measure.h"
#include "reshard/report/saves.h"
#include "reshard/report/survey.h"
#include "reshard/tree/planning.h"

typedef struct {
    Verifier *verifier;
    Arena *arena;
    Arena *scratch; /* cleared after each tensor */
    Map done;       /* tensor objects and logical tensors, by address */
} TagCheck;

static bool is_first_visit(TagCheck *check, const void *address)
{
    if (map_get_at(&check->done, address))
        return false;
    map_set_at(check->arena, &check->done, address, check);
    return true;
}

/* ---- The model ---- */

static void compare_copies(TagCheck *check, const Param *param)
{
    if (!param->value.pieces || param->cut->axis != NOT_CUT || param->cut->copies != COPIES_EQUAL)
        return;
    for (int rank = 1; rank < param->ranks; rank++) {
        const char *name = arena_printf(check->scratch, "%s, a replica in %s and %s,", param->name,
                                        param->files[0], param->files[rank]);
        if (!measure_difference(check->verifier, check->scratch, name, param->value.pieces[0],
                                param->value.pieces[rank]))
            return;
    }
}

static void check_model(TagCheck *check, const Checkpoint *checkpoint, bool copies_differ)
{
    size_t uncovered = 0;
    FOR_EACH(each, checkpoint->model.params) {
        const Param *param = *each;
        uncovered += param->cut == &cut_unknown && param->ranks > 1;
        if (!param->value.whole || param->cut->copies == COPIES_OWN || param->cut == &cut_unknown)
            continue;
        for (int rank = 0; param->stored && rank < (copies_differ ? 1 : param->ranks); rank++)
            is_first_visit(check, object_as_tensor(param->stored[rank]));
        if (!is_first_visit(check, param->value.whole))
            continue;
        if (copies_differ)
            compare_copies(check, param);
        const char *name = arena_printf(check->scratch, "%s of %s", param->name, checkpoint->folder->label);
        measure_tensor(check->verifier, check->scratch, name, param->value.whole);
        arena_clear(check->scratch);
    }
    if (uncovered)
        log_notice("warning: %s: no rule covers %zu of its tensors, so their pieces were not compared "
                   "between ranks; describe them in rules=FILE",
                   checkpoint->folder->label, uncovered);
}

/* Reading them is what compares their copies; their values are checked with their files. */
static void check_extras(TagCheck *check, const Checkpoint *checkpoint, const ShardSet *set)
{
    FOR_EACH(extra, set->extras) {
        if (extra->value && set->ranks > 1) {
            const char *name = arena_printf(check->scratch, "a tensor of %s", checkpoint->folder->label);
            measure_difference(check->verifier, check->scratch, name, extra->value, extra->value);
            arena_clear(check->scratch);
        }
    }
}

/* ---- The view ---- */

static void measure_quantization(Verifier *verifier, Arena *scratch, const Plan *plan)
{
    uint64_t bytes = 0;
    FOR_EACH(param, plan->model->params)
        if (plan_codec(plan, *param))
            bytes += (uint64_t)shape_elements(&(*param)->value.whole->shape) *
                     ((*param)->value.whole->dtype->size + FLOAT32->size);
    verifier->expect(verifier->context, bytes);
    FOR_EACH(param, plan->model->params) {
        const Codec *codec = plan_codec(plan, *param);
        for (int rank = 0; codec && rank < plan->sizes.mp; rank++) {
            const char *name = arena_printf(
                scratch, "%s of %s%s as %s", (*param)->name, plan->model->label,
                plan->sizes.mp > 1 ? arena_printf(scratch, " on rank %d", rank) : "", codec->name);
            const Logical *rounded =
                codec->decode(scratch, codec, plan_encode(scratch, plan, *param, rank), &plan->codec_options);
            measure_error(verifier, scratch, name, plan_piece(scratch, plan, *param, rank), rounded);
            arena_clear(scratch);
        }
    }
}

typedef struct {
    Verifier *verifier;
    Arena *arena;
    const Checkpoint *checkpoint;
    Doubts *doubts;
} Planning;

static void try_view(void *argument)
{
    const Planning *planning = argument;
    const Folder *folder = planning->checkpoint->folder;
    const Plan *plan =
        plan_make(planning->arena, planning->checkpoint, &folder->site->options->view, folder->path);
    FOR_EACH(doubt, plan->doubts)
        doubts_add(planning->arena, planning->doubts, "%s", *doubt);
    if (plan->view.quant)
        measure_quantization(planning->verifier, arena_child(planning->arena), plan);
}

/* Raises the doubts that a mount with the same options would. A view that cannot be made is no fault of the
 * source.
 */
static void check_view(Verifier *verifier, Arena *arena, const Survey *survey)
{
    const Folder *folder = survey->folder;
    Doubts doubts = {0};
    FOR_EACH(doubt, folder->doubts)
        doubts_add(arena, &doubts, "%s", *doubt);
    FOR_EACH(checkpoint, folder->checkpoints) {
        const char *problem =
            survey->problem ? NULL
                            : refusal_of(arena, try_view, &(Planning){verifier, arena, *checkpoint, &doubts});
        if (problem && folder->site->options->view.quant)
            log_notice("warning: the error of quant= is not measured: %s", problem);
    }
    verifier_raise(verifier, &doubts, folder->site->options->source.strict);
}

/* ---- Tags ---- */

/* The same tag with no regard to its optimizer or its replicas, to find out more than the first problem. */
static Survey survey_leniently(Arena *arena, const Site *site, const char *tag)
{
    Options *options = arena_copy(arena, site->options, sizeof *options);
    options->source.replicas = REPLICAS_FIRST;
    Site *lenient = arena_copy(arena, site, sizeof *site);
    lenient->options = options;
    return survey_tag(arena, lenient, tag, false);
}

static void check_tag(FileCheck *files, Arena *arena, const Site *site, const char *tag)
{
    Verifier *verifier = files->verifier;
    TagCheck check = {verifier, arena, arena_child(arena), {0}};
    Survey survey = survey_tag(arena, site, tag, !site->options->view.drop_optimizer);
    if (survey.folder->cannot_keep_optimizer)
        survey = survey_tag(arena, site, tag, false);
    bool copies_differ = false;
    if (survey.problem) {
        verifier_report(verifier, "%s", survey.problem);
        Survey second = survey_leniently(arena, site, tag);
        copies_differ = !second.problem && site->options->source.replicas == REPLICAS_CHECK;
        survey = second.problem ? survey : second;
    }
    check_view(verifier, arena, &survey);
    verifier->expect(verifier->context, survey_bytes(&survey));

    FOR_EACH(checkpoint, survey.folder->checkpoints) {
        if (survey.problem)
            break;
        check_model(&check, *checkpoint, copies_differ);
        FOR_EACH(set, (*checkpoint)->model.templates.sets)
            check_extras(&check, *checkpoint, *set);
        saves_check(verifier, arena, *checkpoint);
    }
    files_check_opened(files, survey.folder, &check.done);
}

typedef struct {
    Arena *arena;
    const Site *site;
    Strings *tags;
} Tracked;

static void add_tracked_tag(void *argument)
{
    const Tracked *tracked = argument;
    const char *newest = survey_newest(tracked->arena, tracked->site);
    if (newest && !strings_contain(tracked->tags, newest))
        PUSH(tracked->arena, *tracked->tags, newest);
}

void verify_source(Verifier *verifier, const Engine *engine)
{
    Arena *arena = verifier->arena;
    const Site *site = survey_site(engine);
    Strings tags = survey_tags(arena, site);
    const char *problem = refusal_of(arena, add_tracked_tag, &(Tracked){arena, site, &tags});
    if (problem)
        verifier_report(verifier, "%s", problem);
    Arena *scratch = arena_child(arena);
    FileCheck files = {verifier, .arena = arena};
    FOR_EACH(tag, tags) {
        check_tag(&files, scratch, site, *tag);
        arena_clear(scratch);
    }
    files_check_rest(&files, site);
}

void verify_file(Verifier *verifier, const char *path)
{
    Arena *arena = verifier->arena;
    verifier->expect(verifier->context, (uint64_t)source_stat(source_open(arena, path, path))->st_size);
    files_check_one(&(FileCheck){verifier, .arena = arena}, path);
}

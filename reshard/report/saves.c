#include "reshard/report/saves.h"

#include <inttypes.h>
#include <sys/param.h>

#include "reshard/base/pattern.h"
#include "reshard/optimizer/saved.h"
#include "reshard/report/chunks.h"
#include "reshard/report/survey.h"

enum { NO_STEP = -1, SAMPLE_ELEMENTS = 4096 };

/* ---- Step counts ---- */

/* A parameter that got no gradient lags behind, so a file is known by its largest count. */
typedef struct {
    Arena *arena;
    Source *source;
    int64_t step;
    bool is_bare; /* the file is the optimizer's state dict itself */
} FileStep;

typedef VECTOR(FileStep) FileSteps;

static void note_step(FileStep *saved, const Object *count)
{
    int64_t step;
    if (saved_count(saved->arena, count, &step))
        saved->step = MAX(saved->step, step);
}

static bool find_steps(void *saved, Object *object, const char *path)
{
    if (*path && !pattern_match(((FileStep *)saved)->is_bare ? "state*" : "optimizer*", path, NULL))
        return false;
    if (*path && object_is_mapping(object))
        note_step(saved, object_get(object, "step"));
    return !object_as_tensor(object);
}

static void read_chunk_steps(FileStep *saved)
{
    Chunks chunks = chunks_list(saved->arena, saved->source);
    FOR_EACH(chunk, chunks.all) {
        const char *name;
        if (!pattern_match("*state.*.step", chunk->entry->name, NULL))
            continue;
        const Recipe *archive = chunk_open(saved->arena, &chunks, chunk, &name);
        note_step(saved, torch_read(saved->arena, archive, name).root);
    }
}

static void read_steps(void *argument)
{
    FileStep *saved = argument;
    if (chunks_is_metadata(source_name(saved->source)))
        read_chunk_steps(saved);
    else if (pattern_match("*.(pt|pth)", source_name(saved->source), NULL))
        object_walk(saved->arena, survey_file(saved->arena, saved->source), find_steps, saved);
}

/* Leaves out a file that cannot be read: checking its CRCs reports that. */
static FileSteps list_steps(Arena *arena, const Folder *folder)
{
    FileSteps files = {0};
    Arena *scratch = arena_child(arena);
    FOR_EACH(source, folder->sources) {
        FileStep saved = {
            scratch, *source, NO_STEP,
            pattern_match("*optim_world_size_{ranks}_rank_{rank}.pt", source_name(*source), NULL)};
        if (!refusal_of(scratch, read_steps, &saved) && saved.step != NO_STEP)
            PUSH(arena, files, saved);
        arena_clear(scratch);
    }
    return files;
}

int64_t saves_step(Arena *arena, const Checkpoint *checkpoint)
{
    FileSteps files = list_steps(arena, checkpoint->folder);
    int64_t step = NO_STEP;
    FOR_EACH(file, files)
        step = MAX(step, file->step);
    return step;
}

/* One of the files with the count that most have, if most have one. */
static const FileStep *majority_of(const FileSteps *files)
{
    const FileStep *leader = NULL;
    size_t lead = 0;
    FOR_EACH(file, *files) {
        leader = lead ? leader : file;
        lead = leader->step == file->step ? lead + 1 : lead - 1;
    }
    return leader;
}

static bool steps_agree(Verifier *verifier, Arena *arena, const Folder *folder)
{
    FileSteps files = list_steps(arena, folder);
    const FileStep *most = majority_of(&files);
    bool agree = true;
    FOR_EACH(file, files) {
        if (file->step == most->step)
            continue;
        agree = false;
        verifier_report(verifier,
                        "the optimizer in %s is at step %" PRId64 ", but that in %s at step %" PRId64
                        "; these files come from different saves, so restore the right one",
                        source_name(file->source), file->step, source_name(most->source), most->step);
    }
    return agree;
}

/* ---- Master weights ---- */

/* How many of one shard's weights are their master weights, rounded. */
typedef struct {
    const char *file;
    size_t equal, unequal;
} Agreement;

static const Logical *master_of(const Param *param)
{
    FOR_EACH(state, param->state)
        if (!state->key && dtype_is_computable(state->value.whole->dtype))
            return state->value.whole;
    return NULL;
}

static const Recipe *sample_of(Arena *arena, const Logical *tensor, const DType *dtype)
{
    uint64_t size = (uint64_t)MIN(shape_elements(&tensor->shape), SAMPLE_ELEMENTS) * tensor->dtype->size;
    return recipe_cast(arena, recipe_slice(arena, logical_bytes(arena, tensor), 0, size), tensor->dtype,
                       dtype);
}

typedef struct {
    Arena *arena;
    const Param *param;
    int rank;
    Agreement *agreement;
} Sampling;

static void compare_samples(void *argument)
{
    const Sampling *sampling = argument;
    Arena *arena = sampling->arena;
    const Param *param = sampling->param;
    const Logical *weight = cut_piece(arena, param->cut, param->value.whole, sampling->rank, param->ranks);
    const Logical *master = cut_piece(arena, param->cut, master_of(param), sampling->rank, param->ranks);
    const Recipe *sample = sample_of(arena, weight, weight->dtype);
    if (memcmp(recipe_load(arena, sample), recipe_load(arena, sample_of(arena, master, weight->dtype)),
               recipe_size(sample)) != 0)
        sampling->agreement->unequal++;
    else
        sampling->agreement->equal++;
}

/* Some optimizer files record no step. But an update ends by rounding the master weights into the weights, so
 * where that holds for one shard, it must hold for all. */
static void check_masters(Verifier *verifier, Arena *arena, const Model *model)
{
    VECTOR(Agreement *) shards = {0};
    Map by_file = {0};
    Arena *scratch = arena_child(arena);
    FOR_EACH(each, model->params) {
        const Param *param = *each;
        for (int rank = 0; master_of(param) && param->cut->axis != NOT_CUT && rank < param->ranks; rank++) {
            Agreement **shard =
                (Agreement **)map_place(arena, &by_file, param->files[rank], strlen(param->files[rank]));
            if (!*shard) {
                *shard = arena_copy(arena, &(Agreement){.file = param->files[rank]}, sizeof(Agreement));
                PUSH(arena, shards, *shard);
            }
            refusal_of(scratch, compare_samples, &(Sampling){scratch, param, rank, *shard});
            arena_clear(scratch);
        }
    }
    const Agreement *sound = NULL;
    FOR_EACH(shard, shards)
        sound = (*shard)->equal && !(*shard)->unequal ? *shard : sound;
    FOR_EACH(shard, shards)
        if (sound && (*shard)->unequal > MAX((*shard)->equal, 1))
            verifier_report(
                verifier,
                "the weights in %s do not match their master weights, though those in %s do; that shard "
                "and its optimizer state come from different saves, so restore the right file",
                (*shard)->file, sound->file);
}

/* ---- A checkpoint ---- */

void saves_check(Verifier *verifier, Arena *arena, const Checkpoint *checkpoint)
{
    const Folder *folder = checkpoint->folder;
    const Model *model = &checkpoint->model;
    Strings problems = checkpoint->reader->check_deferred
                           ? checkpoint->reader->check_deferred(arena, checkpoint)
                           : (Strings){0};
    FOR_EACH(problem, problems)
        verifier_report(verifier, "%s", *problem);
    if (!checkpoint->optimizer || folder->site->options->source.replicas != REPLICAS_CHECK)
        return;
    /* The files of several checkpoints in one folder need not agree. */
    if (folder->checkpoints.count == 1 && !steps_agree(verifier, arena, folder))
        return;
    if (model->optimizer_is_mixed)
        verifier_report(verifier, "%s", model->optimizer_problem);
    else
        check_masters(verifier, arena, model);
}

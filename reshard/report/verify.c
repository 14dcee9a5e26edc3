/* One source on its own. The model's tensors are read whole, which compares their replicas; then each file
 * is gone through for what that has left, such as optimizer state. */
#include "reshard/report/verify.h"

#include "reshard/family/pattern.h"
#include "reshard/model/extras.h"
#include "reshard/report/measure.h"
#include "reshard/report/survey.h"

static const char TENSOR_FILES[] = "*.(pt|pth|safetensors)";

typedef struct {
    Verifier *verifier;
    Arena *arena;
    Arena *scratch; /* cleared after each tensor */
    Map done;       /* tensor objects and logical tensors by address, files by name */
} Audit;

static bool is_first_visit(Audit *audit, const void *address)
{
    if (map_get_at(&audit->done, address))
        return false;
    map_set_at(audit->arena, &audit->done, address, audit);
    return true;
}

/* Values are worth a look only if their bytes are the ones that were saved. */
static void check_tensor(Audit *audit, const char *name, const Logical *tensor)
{
    audit->verifier->tensors++;
    if (measure_records(audit->verifier, logical_bytes(audit->scratch, tensor)))
        measure_finite(audit->verifier, audit->scratch, name, tensor);
    arena_clear(audit->scratch);
}

/* ---- The model ---- */

static void compare_copies(Audit *audit, const Param *param)
{
    if (!param->pieces || param->cut.axis != NOT_CUT || param->cut.copies != COPIES_EQUAL)
        return;
    for (int rank = 1; rank < param->ranks; rank++) {
        const char *name = arena_printf(audit->scratch, "%s, a replica in %s and %s,", param->name,
                                        param->files[0], param->files[rank]);
        if (!measure_difference(audit->verifier, audit->scratch, name, param->pieces[0], param->pieces[rank]))
            return;
    }
}

static void check_model(Audit *audit, const Checkpoint *checkpoint, bool copies_differ)
{
    FOR_EACH(each, checkpoint->model.params) {
        const Param *param = *each;
        if (!param->whole || param->cut.copies == COPIES_OWN)
            continue;
        for (int rank = 0; param->stored && rank < (copies_differ ? 1 : param->ranks); rank++)
            is_first_visit(audit, object_as_tensor(param->stored[rank]));
        if (!is_first_visit(audit, param->whole))
            continue;
        if (copies_differ)
            compare_copies(audit, param);
        check_tensor(audit, arena_printf(audit->scratch, "%s of %s", param->name, checkpoint->folder->label),
                     param->whole);
    }
}

/* Reading them is what compares their copies; their values are told with their files. */
static void check_extras(Audit *audit, const Checkpoint *checkpoint, const ShardSet *set)
{
    FOR_EACH(extra, set->extras) {
        if (extra->value && set->ranks > 1) {
            const char *name = arena_printf(audit->scratch, "a tensor of %s", checkpoint->folder->label);
            measure_difference(audit->verifier, audit->scratch, name, extra->value, extra->value);
            arena_clear(audit->scratch);
        }
    }
}

/* ---- Files ---- */

typedef struct {
    Audit *audit;
    const char *name;
    const char *path; /* to open, if `root` is not parsed yet */
    const Object *root;
} File;

/* An expanded tensor can have any number of elements, so its storage stands for it. */
static const Logical *values_of(Arena *arena, const Tensor *tensor)
{
    const Recipe *data = tensor->storage->data;
    Shape held = {1, {(int64_t)(recipe_size(data) / tensor->dtype->size)}};
    if (shape_elements(&tensor->shape) <= held.size[0])
        return logical_stored(arena, tensor);
    return logical_flat(arena, recipe_slice(arena, data, 0, (uint64_t)held.size[0] * tensor->dtype->size),
                        tensor->dtype, &held);
}

static bool check_object(void *context, Object *object, const char *path)
{
    const File *file = context;
    Audit *audit = file->audit;
    if (object->kind == OBJECT_STORAGE)
        measure_records(audit->verifier, object->data);
    if (object->kind == OBJECT_TENSOR && is_first_visit(audit, object->tensor))
        check_tensor(audit, arena_printf(audit->scratch, "%s of %s", *path ? path : "the tensor", file->name),
                     values_of(audit->scratch, object->tensor));
    return true;
}

static void walk_file(void *argument)
{
    File *file = argument;
    Arena *arena = file->audit->arena;
    if (!file->root)
        file->root = survey_file(arena, source_open(arena, file->path, file->name));
    object_walk(arena, file->root, check_object, file);
}

static void check_file(File file)
{
    Audit *audit = file.audit;
    if (map_get(&audit->done, file.name))
        return;
    map_set(audit->arena, &audit->done, file.name, audit);
    const char *problem = survey_attempt(audit->arena, walk_file, &file);
    if (problem)
        verifier_report(audit->verifier, "%s", problem);
}

static void check_files(Audit *audit, const Folder *folder)
{
    FOR_EACH(checkpoint, folder->checkpoints)
        FOR_EACH(set, (*checkpoint)->sets)
            for (const Shard *shard = (*set)->shards; shard < (*set)->shards + (*set)->ranks; shard++)
                if (shard->source)
                    check_file((File){audit, source_name(shard->source), NULL, shard->document.root});
    FOR_EACH(source, folder->sources)
        if (pattern_match(TENSOR_FILES, source_name(*source), NULL))
            check_file((File){audit, source_name(*source), source_path(*source), NULL});
    FOR_EACH(name, folder->names)
        if (name->kind == NAME_FILE && name->name[0] != '.' && pattern_match(TENSOR_FILES, name->name, NULL))
            check_file((File){audit, path_join(audit->arena, folder->relative, name->name),
                              path_join(audit->arena, folder->path, name->name), NULL});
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

static void check_tag(Verifier *verifier, Arena *arena, const Site *site, const char *tag)
{
    Audit audit = {verifier, arena, arena_child(arena), {0}};
    Survey survey = survey_tag(arena, site, tag, !site->options->view.drop_optimizer);
    bool copies_differ = false;
    if (survey.problem) {
        verifier_report(verifier, "%s", survey.problem);
        Survey second = survey_leniently(arena, site, tag);
        copies_differ = !second.problem && site->options->source.replicas == REPLICAS_CHECK;
        survey = second.problem ? survey : second;
    }
    uint64_t bytes = 0;
    FOR_EACH(source, survey.folder->sources)
        bytes += (uint64_t)source_stat(*source)->st_size;
    verifier->expect(verifier->context, bytes);

    FOR_EACH(checkpoint, survey.folder->checkpoints) {
        if (survey.problem)
            break;
        check_model(&audit, *checkpoint, copies_differ);
        FOR_EACH(set, (*checkpoint)->sets)
            check_extras(&audit, *checkpoint, *set);
    }
    check_files(&audit, survey.folder);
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
    const char *problem = survey_attempt(arena, add_tracked_tag, &(Tracked){arena, site, &tags});
    if (problem)
        verifier_report(verifier, "%s", problem);
    Arena *scratch = arena_child(arena);
    FOR_EACH(tag, tags) {
        check_tag(verifier, scratch, site, *tag);
        arena_clear(scratch);
    }
}

void verify_file(Verifier *verifier, const char *path)
{
    Arena *arena = verifier->arena;
    Audit audit = {verifier, arena, arena_child(arena), {0}};
    verifier->expect(verifier->context, (uint64_t)source_stat(source_open(arena, path, path))->st_size);
    check_file((File){&audit, path, path, NULL});
}

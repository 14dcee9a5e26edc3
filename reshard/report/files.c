#include "reshard/report/files.h"

#include <unistd.h>

#include "reshard/base/pattern.h"
#include "reshard/format/diagnose.h"
#include "reshard/report/chunks.h"
#include "reshard/report/measure.h"
#include "reshard/report/survey.h"

/* Files with these names must hold tensors. Others, such as any other *.bin, are known by their content. */
static const char *const tensor_names[] = {
    "*.(pt|pth|safetensors)",
    "*(pytorch_model|adapter_model|training_args|optimizer|scheduler)*.bin",
};

enum { DEEPEST_FOLDER = 64 }; /* as in a view */

typedef struct {
    FileCheck *check;
    const char *name;
    const char *path;
    const Object *root;  /* if it has been parsed */
    const Map *measured; /* with `root` */
    bool is_given;       /* by the user, and so must hold tensors */
    bool passes_through; /* and so is a stage of the progress */
    Arena *arena;        /* ends with the file */
    Arena *scratch;      /* cleared after each tensor */
} File;

/* ---- Objects ---- */

/* An expanded tensor can have any number of elements, so its storage stands for it. */
static const Logical *values_of(Arena *arena, const Tensor *tensor)
{
    const Recipe *data = tensor->storage->data;
    Shape held = {1, {(int64_t)(recipe_size(data) / tensor->dtype->size)}};
    if (shape_elements(tensor->shape) <= held.size[0])
        return logical_stored(arena, tensor);
    return logical_flat(arena, recipe_slice(arena, data, 0, (uint64_t)held.size[0] * tensor->dtype->size),
                        tensor->dtype, &held);
}

static bool check_object(void *context, Object *object, const char *path)
{
    const File *file = context;
    Verifier *verifier = file->check->verifier;
    if (object->kind == OBJECT_STORAGE)
        measure_records(verifier, object->data);
    if (object->kind != OBJECT_TENSOR || file->check->crcs_only ||
        (file->measured && map_get_at(file->measured, object->tensor)))
        return true;
    /* A single number is often infinite on purpose, as the best loss so far or the value of a mask is. */
    if (file->passes_through && shape_elements(object->tensor->shape) == 1)
        return true;
    const char *name = arena_printf(file->scratch, "%s of %s", *path ? path : "the tensor", file->name);
    measure_tensor(verifier, file->scratch, name, values_of(file->scratch, object->tensor));
    arena_clear(file->scratch);
    return true;
}

static void report_refusal(const File *file, void (*work)(void *), void *argument)
{
    const char *problem = refusal_of(file->arena, work, argument);
    if (problem)
        verifier_report(file->check->verifier, "%s", problem);
}

/* ---- Distributed checkpoints ---- */

typedef struct {
    const File *metadata;
    Chunks *chunks;
    const StoredChunk *chunk;
    Arena *arena;
} ChunkCheck;

static void check_chunk(void *argument)
{
    const ChunkCheck *one = argument;
    File file = *one->metadata;
    Verifier *verifier = file.check->verifier;
    const Recipe *bytes = chunk_open(one->arena, one->chunks, one->chunk, &file.name);
    const Object *root = torch_read(one->arena, bytes, file.name).root;
    /* The model's chunks have been read, through objects of their own. */
    const Tensor *tensor = object_as_tensor(root);
    if (tensor && sums_have(verifier->sums, tensor->storage->data))
        measure_records(verifier, tensor->storage->data);
    else
        object_walk(one->arena, root, check_object, &file);
    measure_records(verifier, torch_records(one->arena, bytes, file.name).recipe);
}

static void check_chunks(const File *file, Source *metadata)
{
    Chunks chunks = chunks_list(file->arena, metadata);
    Arena *arena = arena_child(file->arena);
    FOR_EACH(chunk, chunks.all) {
        report_refusal(file, check_chunk, &(ChunkCheck){file, &chunks, chunk, arena});
        arena_clear(arena);
    }
}

/* ---- One file ---- */

static bool has_tensor_name(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(tensor_names); i++)
        if (pattern_match(tensor_names[i], path_base(name), NULL))
            return survey_is_final_name(name);
    return false;
}

static bool is_distcp(const char *name)
{
    return pattern_match("*.distcp", name, NULL);
}

/* Programs and plain pickles are often named *.pt, and are not damaged for that. */
static bool holds_tensors(const File *file, const Recipe *bytes, TorchRecords records)
{
    if (file->is_given)
        return true;
    if (records.is_program || !survey_is_final_name(file->name))
        return false;
    Format format = format_of(bytes);
    return records.recipe || format == FORMAT_LEGACY ||
           (format != FORMAT_PICKLE && has_tensor_name(file->name));
}

static void read_file(void *argument)
{
    File *file = argument;
    Verifier *verifier = file->check->verifier;
    Source *source = source_open(file->arena, file->path, file->name);
    if (!file->is_given && chunks_is_metadata(file->name)) {
        check_chunks(file, source);
        return;
    }
    const Recipe *bytes = recipe_source(file->arena, source);
    TorchRecords records = survey_records(file->arena, source);
    if (file->passes_through)
        verifier->expect(verifier->context, recipe_size(bytes));
    if (!file->root && holds_tensors(file, bytes, records))
        file->root = survey_file(file->arena, source);
    object_walk(file->arena, file->root, check_object, file);
    measure_records(verifier, records.recipe);
}

static void check_file(File file)
{
    FileCheck *check = file.check;
    /* A distcp file is many archives, which are found through the metadata. */
    if (map_get(&check->done, file.name) || (!file.is_given && is_distcp(file.name)))
        return;
    map_set(check->arena, &check->done, file.name, check);
    file.arena = check->scratch = check->scratch ? check->scratch : arena_child(check->arena);
    file.scratch = arena_child(file.arena);
    report_refusal(&file, read_file, &file);
    arena_clear(file.arena);
}

void files_check_one(FileCheck *check, const char *path)
{
    check_file((File){check, path, path, .is_given = true});
}

/* ---- Folders ---- */

void files_check_opened(FileCheck *check, const Folder *folder, const Map *measured)
{
    FOR_EACH(checkpoint, folder->checkpoints)
        FOR_EACH(set, (*checkpoint)->model.templates.sets)
            for (const Shard *shard = (*set)->shards; shard < (*set)->shards + (*set)->ranks; shard++)
                if (shard->source && shard->graph.root)
                    check_file((File){check, source_name(shard->source), source_path(shard->source),
                                      shard->graph.root, .measured = measured});
    FOR_EACH(source, folder->sources)
        check_file((File){check, source_name(*source), .path = source_path(*source)});
}

static bool has_distcp_files(const Folder *folder)
{
    FOR_EACH(each, folder->names)
        if (is_distcp(each->name))
            return true;
    return false;
}

/* Other programs keep a .metadata too, and a closed file matters only if it should hold tensors. */
static bool is_worth_opening(const Folder *folder, const char *name, const char *path)
{
    return chunks_is_metadata(name) ? has_distcp_files(folder) : has_tensor_name(name) || !access(path, R_OK);
}

static void check_folder(FileCheck *check, Arena *arena, const Site *site, const char *relative, int depth)
{
    const Folder *folder = survey_list(arena, site, relative);
    Arena *below = arena_child(arena);
    FOR_EACH(each, folder->names) {
        const char *name = path_join(below, relative, each->name);
        const char *path = path_join(below, folder->path, each->name);
        if (each->kind == NAME_FOLDER && depth < DEEPEST_FOLDER && !access(path, R_OK | X_OK))
            check_folder(check, below, site, name, depth + 1);
        if (each->kind == NAME_FILE && is_worth_opening(folder, name, path))
            check_file((File){check, name, path, .passes_through = true});
        arena_clear(below);
    }
}

void files_check_rest(FileCheck *check, const Site *site)
{
    Arena *arena = arena_child(check->arena);
    check_folder(check, arena, site, "", 0);
    arena_clear(arena);
}

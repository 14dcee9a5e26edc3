/* Finding a distributed checkpoint, and getting at its entries. */
#include "reshard/layout/dcp/distributed.h"

#include <inttypes.h>

#include "reshard/base/pattern.h"
#include "reshard/format/diagnose.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/model/description.h"
#include "reshard/tensor/chunks.h"

static const char METADATA[] = ".metadata";
static const char MEGATRON_CONFIG[] = "metadata.json";

/* ---- Archives ---- */

typedef struct {
    const Recipe *file;
    const char *file_name;
    uint64_t offset;
    uint64_t length;
} Range;

static Range find_range(Distributed *saved, const DcpEntry *entry, const DcpChunk *chunk)
{
    Range *whole = map_get(&saved->files, chunk->file);
    if (!whole) {
        Source *source = folder_open_source(saved->checkpoint->folder, chunk->file);
        const Recipe *file = recipe_source(saved->arena, source);
        whole = NEW(saved->scratch, Range);
        *whole = (Range){file, source_name(source), 0, recipe_size(file)};
        map_set(saved->scratch, &saved->files, chunk->file, whole);
    }
    if (chunk->encoding)
        refuse("%s holds %s encoded as %s, which cannot be read in parts; save it again without the writer's "
               "_extensions",
               whole->file_name, entry->name, chunk->encoding);
    if (chunk->offset > whole->length || chunk->length > whole->length - chunk->offset)
        refuse_cut_off(whole->file_name, "it has %" PRIu64 " bytes, but a chunk of %s ends at %" PRIu64,
                       whole->length, entry->name, chunk->offset + chunk->length);
    return (Range){whole->file, whole->file_name, chunk->offset, chunk->length};
}

static Object *parse_range(Arena *arena, Arena *of_objects, const Range *range, const char *name)
{
    return torch_read_storages(arena, of_objects,
                               recipe_slice(arena, range->file, range->offset, range->length), name)
        .root;
}

Object *distributed_object(Distributed *saved, const DcpEntry *entry)
{
    Range range = find_range(saved, entry, &entry->chunks.items[0]);
    const char *name = dcp_chunk_name(saved->arena, range.file_name, entry->name, range.offset);
    return parse_range(saved->arena, saved->arena, &range, name);
}

/* ---- Tensors ---- */

typedef struct {
    Logical logical;
    Range range;
    const char *entry;
} ChunkTensor;

static const Recipe *select_chunk(Arena *arena, const Logical *self, const Box *box)
{
    const ChunkTensor *chunk = (const ChunkTensor *)self;
    Arena *scratch = arena_child(arena);
    const char *name = dcp_chunk_name(scratch, chunk->range.file_name, chunk->entry, chunk->range.offset);
    const Tensor *tensor = object_as_tensor(parse_range(arena, scratch, &chunk->range, name));
    if (!tensor || tensor->flags)
        refuse("%s is not a plain dense tensor, so it cannot be cut; save it as one", name);
    if (tensor->dtype != self->dtype || !shape_equal(tensor->shape, &self->shape))
        refuse("%s is %s %s, but %s says %s %s; these files do not belong together, so restore the right one",
               name, tensor->dtype->name, shape_text(arena, tensor->shape), METADATA, self->dtype->name,
               shape_text(arena, &self->shape));
    const Recipe *bytes = logical_select(arena, logical_stored(scratch, tensor), box);
    arena_clear(scratch);
    return bytes;
}

static const Logical *lazy_chunk(Distributed *saved, const DcpEntry *entry, const DcpChunk *described,
                                 const char *name)
{
    ChunkTensor *chunk = NEW(saved->arena, ChunkTensor);
    *chunk = (ChunkTensor){{select_chunk, entry->dtype, dcp_chunk_shape(entry, described)},
                           find_range(saved, entry, described),
                           name};
    /* That writer records a length with no room for an archive, and an offset that leads nowhere. */
    if (described->length == (uint64_t)shape_elements(&chunk->logical.shape) * entry->dtype->size)
        refuse("%s holds %s as safetensors, which is not supported in a .distcp file; save it again with "
               "serialization_format=TORCH_SAVE",
               chunk->range.file_name, name);
    return &chunk->logical;
}

const Logical *distributed_tensor(Distributed *saved, const DcpEntry *entry)
{
    const char *name = arena_strdup(saved->arena, entry->name);
    VECTOR(Chunk) chunks = {0};
    FOR_EACH(chunk, entry->chunks)
        PUSH(saved->scratch, chunks, (Chunk){chunk->start, lazy_chunk(saved, entry, chunk, name)});
    return logical_of_chunks(saved->arena, entry->dtype, &entry->shape, chunks.items, chunks.count,
                             arena_printf(saved->scratch, "%s in %s", name, *saved->name));
}

/* ---- The model ---- */

Param *distributed_add(Distributed *saved, Model *model, const char *name, const Logical *tensor,
                       Object *object)
{
    Arena *arena = saved->arena;
    Param *param = model_add(arena, model, arena_strdup(arena, name), saved->name, 1);
    if (object)
        param->stored = arena_copy(arena, &object, sizeof(Object *));
    if (object_as_tensor(object))
        tensor = logical_stored(arena, object_as_tensor(object));
    if (tensor)
        param->value.pieces = on_one_rank(arena, tensor).pieces;
    return param;
}

/* The job's sizes no longer describe the tensors, but for the padding of the vocabulary. */
static void give_whole_sizes(Distributed *saved, const Object *root)
{
    static const char *const sizes[] = {"saved_mp", "saved_pp", "saved_ep", "saved_ranks", "expert_mp"};
    Object *given = saved->checkpoint->model.given;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        object_set(saved->arena, given, sizes[i], object_int(saved->arena, 1));
    const Object *args = saved->checkpoint->model.args;
    Object *mp = object_get(args ? args : object_get(root, "args"), "tensor_model_parallel_size");
    if (!object_is_none(mp))
        object_set(saved->arena, given, "padded_for_mp", mp);
}

static void identify_and_join(void *checkpoint)
{
    checkpoint_identify(checkpoint);
    checkpoint_join(checkpoint);
}

/* A family may have rules for all the names of a model of another type, and not for its shapes. */
static void join_whole_tensors(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Error error;
    if (attempt_nested(identify_and_join, checkpoint, &error))
        return;
    const Family *family = checkpoint->model.family;
    const SourceOptions *options = checkpoint->model.options;
    if (!family || !family_is_hugging_face(family) || options->rules || !description_is_unknown(folder))
        refuse_with(&error);
    checkpoint_nominate_any(checkpoint);
    identify_and_join(checkpoint);
}

void distributed_join(Distributed *saved, Object *const *roots, int ranks)
{
    Arena *arena = saved->arena;
    Checkpoint *checkpoint = saved->checkpoint;
    ShardSet *set = NEW(arena, ShardSet);
    *set = (ShardSet){.shards = NEW_ARRAY(arena, Shard, (size_t)ranks),
                      .names = NEW_ARRAY(arena, const char *, (size_t)ranks),
                      .ranks = ranks,
                      .params = checkpoint->model.params};
    for (int rank = 0; rank < ranks; rank++) {
        set->shards[rank] = (Shard){.file = METADATA, .graph = {roots[rank], TORCH_PROTOCOL}};
        set->names[rank] = *saved->name;
    }
    PUSH(arena, checkpoint->model.templates.sets, set);
    give_whole_sizes(saved, roots[0]);
    join_whole_tensors(checkpoint);
}

/* ---- The folder ---- */

static void find_distributed(Folder *folder)
{
    const Name *metadata = folder_name(folder, METADATA);
    bool found = metadata && metadata->kind == NAME_FILE;
    FOR_EACH(name, folder->names) {
        if (name->name[0] != '.' && pattern_match("*.distcp", name->name, NULL))
            found = name->claimed = true;
    }
    if (found)
        checkpoint_add(folder, &distributed_reader, NULL);
}

static bool is_from_megatron(Folder *folder)
{
    const Neighbour *config = folder_neighbour(folder, MEGATRON_CONFIG);
    if (!folder_name(folder, "common.pt"))
        return object_get(config->content, "sharded_backend") != NULL;
    neighbour_check(config);
    if (!config->exists)
        refuse(
            "%s has Megatron's common.pt but no %s, which is written last; finish the download or the save",
            folder->label, MEGATRON_CONFIG);
    return true;
}

static void read_distributed(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    if (!folder_name(folder, METADATA) && folder_name(folder, "__0.metadata"))
        refuse(
            "%s was saved with use_collectives=False, so no file records how the ranks' files fit together; "
            "save it again with collectives",
            folder->label);
    Source *metadata = folder_open_source(folder, METADATA);
    const char *name = source_name(metadata);
    Distributed saved = {.checkpoint = checkpoint,
                         .arena = arena,
                         .scratch = arena_child(arena),
                         .name = arena_copy(arena, &name, sizeof name)};
    saved.entries = dcp_read_metadata(saved.scratch, recipe_source(arena, metadata), name);
    if (is_from_megatron(folder)) {
        /* It would make a job look for the distributed files. */
        folder_claim(folder, MEGATRON_CONFIG);
        distributed_read_megatron(&saved);
    } else {
        distributed_read_plain(&saved);
    }
    arena_clear(saved.scratch);
}

static const char *default_writer(const Model *model, const View *view)
{
    /* Trainer looks for the distributed files in accelerate's folder, and cannot load any other. */
    if (view->dp && !view->mp && pattern_match("*pytorch_model_fsdp_{n}/", model->label, NULL))
        refuse(
            "%s loads on any number of ranks as it is; leave out dp=, and point the job at the source itself",
            model->label);
    return ranks_writer.name;
}

const Reader distributed_reader = {"distributed", find_distributed, read_distributed,
                                   .default_writer = default_writer, .loads_at = LOADS_AT_ANY_SIZE};

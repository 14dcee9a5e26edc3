/* Whole tensors from every rank's pieces. One file is looked at at a time, and only its pieces are kept. */
#include <inttypes.h>

#include "reshard/layout/fsdp/files.h"
#include "reshard/tensor/chunks.h"

/* As in "state.0.exp_avg". */
enum { OPTIMIZER_DEPTH = 3 };

/* ---- Leaves ---- */

static void add_leaves(Arena *arena, Leaves *leaves, const Object *dict, const char *prefix, int depth)
{
    FOR_EACH(member, dict->members) {
        const char *name = arena_printf(arena, "%s%s", prefix, value_text(arena, member->key));
        if (depth > 1 && object_is_mapping(member->value))
            add_leaves(arena, leaves, member->value, arena_printf(arena, "%s.", name), depth - 1);
        else
            PUSH(arena, *leaves, (Leaf){.name = name, .stored = member->value});
    }
}

static Leaves list_leaves(Arena *arena, const RankFiles *files, const Object *root, int rank)
{
    if (!object_is_mapping(root))
        refuse("%s holds no state dict; restore the file", source_name(files->sources[rank]));
    Leaves leaves = {0};
    add_leaves(arena, &leaves, root, "", files->kind == FILES_OPTIMIZER ? OPTIMIZER_DEPTH : 1);
    return leaves;
}

void fsdp_list(Arena *arena, RankFiles *files)
{
    Source *first = files->sources[0];
    files->graph = torch_read(arena, recipe_source(arena, first), source_name(first));
    files->leaves = list_leaves(arena, files, files->graph.root, 0);
}

void fsdp_refuse_mixed(const RankFiles *files, const char *name, int rank)
{
    refuse("%s differs between %s and %s; these files come from different saves, so restore the right one%s",
           name, source_name(files->sources[0]), source_name(files->sources[rank]),
           files->kind == FILES_MODEL ? "" : ", or give optimizer=drop");
}

/* ---- Collecting the pieces ---- */

typedef struct {
    const Logical *tensor;
    int64_t position; /* of its rank in the mesh */
} Piece;

/* One leaf on all ranks. A plain tensor counts as a DTensor on a mesh with no axes. */
typedef struct {
    DTensor first; /* rank 0's; it has no piece if the leaf is no tensor */
    Piece *pieces; /* by rank */
    int ranks_seen;
} Spread;

typedef struct {
    Arena *arena;
    Arena *scratch; /* lasts for all files */
    RankFiles *files;
    Replicas replicas;
    Spread *spreads; /* by the index of a leaf */
    Map by_name;     /* rank 0's leaves */
} Joiner;

/* The file that is being looked at. */
typedef struct {
    Arena *scratch;
    int rank;
    const char *name;
    const Object *checked_mesh;
    Map owners; /* the first leaf of each tensor, by Elements */
} RankFile;

/* Which stored elements a piece is made of. */
typedef struct {
    const Object *storage;
    int64_t offset;
    int64_t stride[MAX_AXES];
} Elements;

static void check_mesh(const Joiner *joiner, RankFile *file, const Object *pickled, const Mesh *mesh)
{
    if (pickled == file->checked_mesh)
        return;
    file->checked_mesh = pickled;
    int64_t ranks = shape_elements(&mesh->sizes);
    if (ranks > joiner->files->ranks)
        refuse("%s was saved by one of %" PRId64
               " ranks, but the names in its folder are for %d; restore the missing files, or the right one",
               file->name, ranks, joiner->files->ranks);
    if (mesh->position != file->rank && mesh_is_plain(pickled, mesh))
        refuse("%s was saved by rank %" PRId64 " of %" PRId64
               ", which is not what its name says; restore the right file",
               file->name, mesh->position, ranks);
}

static DTensor read_leaf(const Joiner *joiner, RankFile *file, const Leaf *leaf)
{
    if (object_is_sharded_tensor(leaf->stored))
        refuse("%s of %s is a ShardedTensor, which ckptfs cannot read; give FSDP a device_mesh so that it "
               "saves DTensors, or save with torch.distributed.checkpoint",
               leaf->name, file->name);
    if (object_is_dtensor(leaf->stored)) {
        DTensor dtensor = dtensor_read(file->scratch, leaf->stored, leaf->name, file->name);
        check_mesh(joiner, file, dtensor_mesh(leaf->stored), &dtensor.mesh);
        return dtensor;
    }
    const Tensor *tensor = object_as_tensor(leaf->stored);
    return tensor && !tensor->flags ? (DTensor){.piece = tensor, .shape = *tensor->shape} : (DTensor){0};
}

static bool is_spread_alike(const DTensor *one, const DTensor *other)
{
    return one->piece && other->piece && one->piece->dtype == other->piece->dtype &&
           shape_equal(&one->shape, &other->shape) && shape_equal(&one->mesh.sizes, &other->mesh.sizes) &&
           !memcmp(one->cuts, other->cuts, sizeof one->cuts);
}

static Spread *spread_of(const Joiner *joiner, const Leaf *leaf)
{
    return &joiner->spreads[leaf - joiner->files->leaves.items];
}

/* Rank 0 proposes a tie, and any other rank that holds some of the tensor may undo it. */
static void follow_tie(const Joiner *joiner, RankFile *file, Leaf *leaf, const Tensor *piece)
{
    if (!shape_elements(piece->shape))
        return;
    Elements elements = {piece->storage, piece->offset, {0}};
    memcpy(elements.stride, piece->stride, (size_t)piece->shape->axes * sizeof *piece->stride);
    void **place = map_place(file->scratch, &file->owners, &elements, sizeof elements);
    const Leaf *owner = *place;
    *place = owner ? *place : leaf;
    const Leaf *proposed = file->rank == 0 ? owner : leaf->tied;
    if (!proposed)
        return;
    const DTensor *own = &spread_of(joiner, leaf)->first;
    const DTensor *other = &spread_of(joiner, proposed)->first;
    leaf->tied = proposed == owner && is_spread_alike(own, other) ? owner : NULL;
    /* A view could not give one object of rank 0 two contents. */
    if (!leaf->tied && own->piece == other->piece)
        fsdp_refuse_mixed(joiner->files, leaf->name, file->rank);
}

/* Compares CRCs, so that no data is read. */
static bool is_other_count(Arena *scratch, const Logical *one, const Logical *other)
{
    uint32_t crcs[2];
    return recipe_known_crc(logical_bytes(scratch, one), &crcs[0]) &&
           recipe_known_crc(logical_bytes(scratch, other), &crcs[1]) && crcs[0] != crcs[1];
}

static void collect_leaf(Joiner *joiner, RankFile *file, const Leaf *own)
{
    const RankFiles *files = joiner->files;
    Leaf *leaf = map_get(&joiner->by_name, own->name);
    Spread *spread = leaf ? spread_of(joiner, leaf) : NULL;
    if (!spread || spread->ranks_seen++ != file->rank)
        fsdp_refuse_mixed(files, own->name, file->rank);
    DTensor dtensor = read_leaf(joiner, file, own);
    if (file->rank == 0)
        spread->first = dtensor;
    bool is_compared = joiner->replicas != REPLICAS_FIRST;
    if (!dtensor.piece && !spread->first.piece) {
        if (is_compared && !object_equal(leaf->stored, own->stored))
            fsdp_refuse_mixed(files, own->name, file->rank);
        return;
    }
    if (!is_spread_alike(&spread->first, &dtensor))
        fsdp_refuse_mixed(files, own->name, file->rank);

    const Logical *tensor = logical_stored(joiner->arena, dtensor.piece);
    spread->pieces[file->rank] = (Piece){tensor, dtensor.mesh.position};
    follow_tie(joiner, file, leaf, dtensor.piece);
    bool is_count = files->kind == FILES_OPTIMIZER && !dtensor.shape.axes;
    if (is_compared && is_count && is_other_count(file->scratch, spread->pieces[0].tensor, tensor))
        fsdp_refuse_mixed(files, own->name, file->rank);
}

static void collect_rank(Joiner *joiner, int rank)
{
    const RankFiles *files = joiner->files;
    Source *source = files->sources[rank];
    RankFile file = {.scratch = arena_child(joiner->scratch), .rank = rank, .name = source_name(source)};
    Leaves leaves = files->leaves;
    if (rank > 0) {
        const Recipe *bytes = recipe_source(joiner->arena, source);
        leaves = list_leaves(file.scratch, files,
                             torch_read_storages(joiner->arena, file.scratch, bytes, file.name).root, rank);
    }
    FOR_EACH(leaf, leaves)
        collect_leaf(joiner, &file, leaf);
    FOR_EACH(leaf, files->leaves)
        if (spread_of(joiner, leaf)->ranks_seen <= rank)
            fsdp_refuse_mixed(files, leaf->name, rank);
    arena_clear(file.scratch);
}

/* ---- Joining them ---- */

/* The ranks that hold the same box. */
typedef struct {
    int64_t start[MAX_AXES];
    VECTOR(const Logical *) tensors;
    int first_rank, last_rank;
} Replicated;

typedef VECTOR(Replicated *) Boxes;

static Boxes group_by_box(Arena *scratch, const Spread *spread, int ranks)
{
    Boxes boxes = {0};
    Map by_start = {0};
    DTensor dtensor = spread->first;
    for (int rank = 0; rank < ranks; rank++) {
        Replicated found = {.first_rank = rank};
        dtensor.mesh.position = spread->pieces[rank].position;
        Shape shape = dtensor_box(&dtensor, found.start);
        if (!shape_elements(&shape))
            continue;
        Replicated **box = (Replicated **)map_place(scratch, &by_start, found.start, sizeof found.start);
        if (!*box) {
            *box = arena_copy(scratch, &found, sizeof found);
            PUSH(scratch, boxes, *box);
        }
        PUSH(scratch, (*box)->tensors, spread->pieces[rank].tensor);
        (*box)->last_rank = rank;
    }
    return boxes;
}

static const Logical *join_replicas(const Joiner *joiner, const Leaf *leaf, const Replicated *box)
{
    if (box->tensors.count == 1)
        return box->tensors.items[0];
    Source *const *sources = joiner->files->sources;
    const char *label =
        arena_printf(joiner->arena, "%s of %s, with its replicas up to %s,", leaf->name,
                     source_name(sources[box->first_rank]), source_name(sources[box->last_rank]));
    return replicas_join(joiner->arena, box->tensors.items, (int)box->tensors.count, joiner->replicas, label);
}

static const Logical *join_leaf(const Joiner *joiner, Arena *scratch, const Leaf *leaf)
{
    const Spread *spread = spread_of(joiner, leaf);
    Boxes boxes = group_by_box(scratch, spread, joiner->files->ranks);
    Chunk *chunks = NEW_ARRAY(scratch, Chunk, boxes.count);
    for (size_t i = 0; i < boxes.count; i++)
        chunks[i] = (Chunk){boxes.items[i]->start, join_replicas(joiner, leaf, boxes.items[i])};
    const char *label = arena_printf(scratch, "%s in %s and the other ranks", leaf->name,
                                     source_name(joiner->files->sources[0]));
    return logical_of_chunks(joiner->arena, spread->first.piece->dtype, &spread->first.shape, chunks,
                             boxes.count, label);
}

void fsdp_join(Arena *arena, RankFiles *files, Replicas replicas)
{
    Arena *scratch = arena_child(arena);
    Joiner joiner = {arena, scratch, files, replicas, NEW_ARRAY(scratch, Spread, files->leaves.count), {0}};
    FOR_EACH(leaf, files->leaves) {
        map_set(scratch, &joiner.by_name, leaf->name, leaf);
        spread_of(&joiner, leaf)->pieces = NEW_ARRAY(scratch, Piece, (size_t)files->ranks);
    }
    for (int rank = 0; rank < files->ranks; rank++)
        collect_rank(&joiner, rank);

    Arena *of_leaf = arena_child(scratch);
    FOR_EACH(leaf, files->leaves) {
        if (spread_of(&joiner, leaf)->first.piece)
            leaf->whole = leaf->tied ? leaf->tied->whole : join_leaf(&joiner, of_leaf, leaf);
        arena_clear(of_leaf);
    }
    arena_clear(scratch);
}

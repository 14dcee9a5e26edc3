/* The files as another number of ranks would have saved them. Each is rank 0's, with other pieces and another
 * mesh in it. */
#include "reshard/layout/fsdp/files.h"
#include "reshard/plan/rewrite.h"
#include "reshard/plan/taken.h"

/* What the view's files of one kind are made from. */
typedef struct {
    const RankFiles *files;
    Shape mesh;
    const DType *dtype; /* for floating tensors; NULL to keep theirs */
} Output;

/* ---- One file ---- */

typedef struct {
    Arena *arena;
    const Output *output;
    int rank;
    Map copies;   /* of the template's objects */
    Map storages; /* by the whole tensor, so that tied ones stay tied */
    Map meshes;   /* those that are rewritten */
} Filler;

static Object *storage_of(Filler *filler, const Logical *whole, const Box *box)
{
    Arena *arena = filler->arena;
    Object *storage = map_get_at(&filler->storages, whole);
    if (storage)
        return storage;
    const Recipe *bytes = logical_select(arena, whole, box);
    const DType *dtype =
        filler->output->dtype && whole->dtype->floating ? filler->output->dtype : whole->dtype;
    storage = object_storage(arena, dtype, recipe_cast(arena, bytes, whole->dtype, dtype));
    map_set_at(arena, &filler->storages, whole, storage);
    return storage;
}

static void fill_leaf(Filler *filler, const Leaf *leaf, Object *copy, const char *file)
{
    Arena *arena = filler->arena;
    Box box = {.shape = leaf->whole->shape};
    if (!object_is_dtensor(leaf->stored)) {
        object_refill(filler->arena, copy, storage_of(filler, leaf->whole, &box), &box.shape);
        return;
    }
    DTensor dtensor = dtensor_read(arena, leaf->stored, leaf->name, file);
    dtensor.mesh = (Mesh){filler->output->mesh, filler->rank};
    box.shape = dtensor_box(&dtensor, box.start);
    dtensor_refill(arena, copy, storage_of(filler, leaf->whole, &box), &box.shape);
    Object *mesh = dtensor_mesh(copy);
    if (!map_get_at(&filler->meshes, mesh))
        mesh_rewrite(arena, mesh, &dtensor.mesh);
    map_set_at(arena, &filler->meshes, mesh, mesh);
}

static const Recipe *build_cut(Arena *arena, const VirtualFile *file)
{
    Filler filler = {.arena = arena, .output = file->subject, .rank = file->place.dp};
    const RankFiles *files = filler.output->files;
    Graph graph = {object_clone(arena, files->graph.root, &filler.copies), files->graph.protocol};
    FOR_EACH(leaf, files->leaves)
        if (leaf->whole)
            fill_leaf(&filler, leaf, map_get_at(&filler.copies, leaf->stored),
                      source_name(files->sources[0]));
    return torch_write(arena, graph, !file->plan->options->no_crc);
}

/* Further ranks take the source's random states in turn. */
static const Recipe *build_unchanged(Arena *arena, const VirtualFile *file)
{
    const RankFiles *files = ((const Output *)file->subject)->files;
    return recipe_cached(arena, recipe_source(arena, files->sources[file->place.dp % files->ranks]));
}

/* ---- The mesh ---- */

/* The one mesh of all DTensors: (shards), or (copies, shards). It has no axes if there is no DTensor. */
static Shape source_mesh(Arena *arena, const RankFiles *files)
{
    const char *file = source_name(files->sources[0]);
    const Object *checked = NULL;
    Shape sizes = {0};
    FOR_EACH(leaf, files->leaves) {
        if (!object_is_dtensor(leaf->stored))
            continue;
        DTensor dtensor = dtensor_read(arena, leaf->stored, leaf->name, file);
        const Object *pickled = dtensor_mesh(leaf->stored);
        sizes = checked ? sizes : dtensor.mesh.sizes;
        bool is_fsdp = sizes.axes == 1 || (sizes.axes == 2 && dtensor.cuts[0] == REPLICATED);
        if (!is_fsdp || !shape_equal(&sizes, &dtensor.mesh.sizes) || shape_elements(&sizes) != files->ranks ||
            (pickled != checked && !mesh_is_plain(pickled, &dtensor.mesh)))
            refuse(
                "%s of %s lies on a mesh of %s that is not FSDP's alone, so its files can only be shown as "
                "they are; leave out dp= and dtype=, or give as=hf",
                leaf->name, file, shape_text(arena, &dtensor.mesh.sizes));
        checked = pickled;
    }
    return sizes;
}

static bool is_fsdp1(const FsdpFiles *saved)
{
    int64_t version;
    return object_integer(object_get(saved->config->content, "FSDP_version"), &version) && version == 1;
}

/* With hybrid sharding a job fixes the number of shards, and further ranks hold further copies. */
static Shape view_mesh(const Plan *plan, const RankFiles *files)
{
    const char *label = plan->model->label;
    Shape mesh = source_mesh(plan->arena, files);
    int dp = plan->sizes.dp;
    if (mesh.axes == 2 && is_fsdp1(plan->model->templates.own))
        refuse(
            "%s was saved by FSDP1 with hybrid sharding, which loads each file through process groups whose "
            "names only the job knows; leave out dp= and dtype=, or start the job from as=hf",
            source_name(files->sources[0]));
    if (dp == files->ranks)
        return mesh;
    if (!mesh.axes && files->kind == FILES_MODEL)
        refuse(
            "%s holds whole tensors and no DTensors, so it does not say how %d ranks would cut them; leave "
            "out dp=, and start the job from as=hf",
            label, dp);
    int shards = mesh.axes == 2 ? (int)mesh.size[1] : 1;
    if (mesh.axes == 2 && (dp % shards || dp == shards))
        refuse("%s was saved with hybrid sharding over groups of %d ranks, and on %d ranks the job would "
               "build another kind of mesh; give a multiple of %d from dp=%d up, or start the job from as=hf",
               label, shards, dp, shards, 2 * shards);
    mesh.size[0] = dp / shards;
    return mesh;
}

/* ---- All files ---- */

/* `dtype` is NULL if no tensor changes its type. */
static void add_kind(Plan *plan, const RankFiles *files, const DType *dtype)
{
    if (files->problem)
        refuse("%s", files->problem);
    if (!files->sources)
        return;
    int dp = plan->sizes.dp;
    bool is_cut = files->kind != FILES_EXTRA && (dp != files->ranks || dtype);
    Output *output = NEW(plan->arena, Output);
    *output = (Output){files, is_cut ? view_mesh(plan, files) : (Shape){0}, dtype};
    for (int rank = 0; rank < dp; rank++) {
        VirtualFile file = {.path = fsdp_file_name(plan->arena, files, rank, dp),
                            .build = is_cut ? build_cut : build_unchanged,
                            .subject = output,
                            .place = {.dp = rank},
                            .loaded_by = LOADED_BY_PLACE,
                            .rank = arena_printf(plan->arena, "dp=%d", rank)};
        if (!is_cut)
            PUSH(plan->arena, file.sources, source_name(files->sources[rank % files->ranks]));
        plan_add(plan, file);
    }
}

static const DType *changed_type(const Plan *plan)
{
    FOR_EACH(param, plan->model->params) {
        const Logical *whole = (*param)->value.whole;
        if (whole && whole->dtype->floating && whole->dtype != plan->view.dtype)
            return plan->view.dtype;
    }
    return NULL;
}

static void check_expressible(const Plan *plan)
{
    bool is_padded = false;
    FOR_EACH(param, plan->model->params)
        is_padded |= plan->cuts[(*param)->index]->resize > 0;
    const char *option = plan->view.quant ? "quant" : is_padded ? "vocab_multiple" : NULL;
    if (option)
        refuse("%s: FSDP's rank files cannot express %s=; leave that option out, or give as= too",
               plan->model->label, option);
    if (plan->sizes.dp > MAX_RANKS)
        refuse("%s: a view of FSDP's rank files has at most %d ranks; give a smaller dp=", plan->model->label,
               MAX_RANKS);
}

static void rewrite_config(Plan *plan, const Neighbour *config)
{
    neighbour_check(config);
    Object *json = object_clone(plan->arena, config->content, NULL);
    Field size = {"world_size", object_int(plan->arena, plan->sizes.dp)};
    if (fields_apply(plan->arena, &(Fields){&size, 1, 1}, json))
        plan_add_json(plan, FSDP_CONFIG, json, FSDP_CONFIG);
}

static void add_rank_files(Plan *plan)
{
    const FsdpFiles *saved = plan->model->templates.own;
    check_expressible(plan);
    option_take(plan, KEY_DP);
    if (plan->sizes.dp != plan->model->sizes.dp) {
        verdict_apply(plan, &saved->verdict);
        rewrite_config(plan, saved->config);
    }
    add_kind(plan, &saved->files[FILES_MODEL], changed_type(plan));
    add_kind(plan, &saved->files[FILES_OPTIMIZER], NULL);
    add_kind(plan, &saved->files[FILES_EXTRA], NULL);
}

const Writer fsdp_writer = {"fsdp", add_rank_files, .codecs = CODEC_FOR_SHARDS};

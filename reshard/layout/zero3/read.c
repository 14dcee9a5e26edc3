#include "reshard/base/pattern.h"
#include "reshard/layout/autotp/autotp.h"
#include "reshard/layout/ranks/own_ranks.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/layout/zero/zero.h"
#include "reshard/layout/zero3/zero3.h"
#include "reshard/model/wrappers.h"
#include "reshard/tensor/flat.h"

static const char MODEL_FILES[] = "zero_pp_rank_{dp}_mp_rank_{rank}_model_states.pt";

static void find_zero3(Folder *folder)
{
    Checkpoint *checkpoint = NULL;
    FOR_EACH(name, folder->names) {
        Match match;
        if (!pattern_match(MODEL_FILES, name->name, &match))
            continue;
        if (!checkpoint)
            checkpoint = checkpoint_add(folder, &zero3_reader, NEW(folder->arena, Zero3));
        checkpoint->pattern = DEEPSPEED_SHARDS;
        size_include_rank(&checkpoint->model.sizes.mp, match_number(&match, "rank"), folder, name->name);
        size_include_rank(&checkpoint->model.sizes.dp, match_number(&match, "dp"), folder, name->name);
        name->claimed = true;
    }
}

/* ---- Reading ---- */

/* Finds one tensor-parallel rank's weights. */
typedef struct {
    Arena *arena;
    Checkpoint *checkpoint;
    int rank;
    const Shard *model; /* of the first data-parallel rank */
    const char *file;
    Object **buffers; /* the ranks' partitions of one flat buffer, and the files they are in */
    const char **files;
    bool *is_filled; /* by the index of a param */
    Map by_bare_name;
} Filler;

/* The tables of parameters may spell a name with other wrappers than `module` does. */
static Param *param_named(const Filler *filler, const char *name)
{
    Param *param = map_get(&filler->checkpoint->model.by_name, name);
    return param ? param : map_get(&filler->by_bare_name, name_unwrapped(filler->arena, name));
}

static Param *empty_param(const Filler *filler, const char *name)
{
    Param *param = param_named(filler, name);
    if (!param || !param->value.pieces || filler->is_filled[param->index] ||
        !dtype_is_computable(param->value.pieces[filler->rank]->dtype))
        refuse("%s lists a parameter %s that `module` has no place for", filler->file, name);
    filler->is_filled[param->index] = true;
    return param;
}

static void fill(const Filler *filler, FlatReader *reader, const Member *named_shape)
{
    Shape shape;
    Param *param = empty_param(filler, zero_named_shape(named_shape, filler->file, &shape));
    param->value.pieces[filler->rank] =
        flat_take(filler->arena, reader, &shape, param->value.pieces[filler->rank]->dtype);
}

static FlatReader open_masters(const Filler *filler, ShardSet *const *zero, size_t buffer)
{
    int dp = filler->checkpoint->model.sizes.dp;
    for (int i = 0; i < dp; i++) {
        const Object *root = zero[i]->shards[filler->rank].graph.root;
        filler->buffers[i] =
            object_at(object_path(root, "optimizer_state_dict.fp32_flat_groups"), (int64_t)buffer);
        filler->files[i] = zero[i]->names[filler->rank];
    }
    return flat_open(filler->arena, PACK_PIECES, filler->buffers, filler->files, dp);
}

static void fill_trained(const Filler *filler, ShardSet *const *zero)
{
    const Object *lists = zero_param_shapes(filler->arena, filler->model, &zero[0]->shards[filler->rank]);
    if (!lists)
        refuse("%s has no param_shapes, so no file records what the ZeRO files hold", filler->file);
    size_t buffer = 0;
    FlatReader reader = open_masters(filler, zero, buffer++);
    FOR_EACH(shapes, lists->items)
        FOR_EACH(member, (*shapes)->members) {
            Shape shape;
            if (flat_is_spent(&reader) && object_shape(member->value, &shape) && shape_elements(&shape)) {
                flat_close(&reader);
                reader = open_masters(filler, zero, buffer++);
            }
            fill(filler, &reader, member);
        }
    flat_close(&reader);
}

static void fill_frozen(const Filler *filler)
{
    Checkpoint *checkpoint = filler->checkpoint;
    const Object *shapes = object_get(filler->model->graph.root, "frozen_param_shapes");
    if (!object_is_mapping(shapes))
        return;
    FOR_EACH(member, shapes->members) {
        for (int i = 0; i < checkpoint->model.sizes.dp; i++) {
            const ShardSet *set = zero3_parse(checkpoint, i)->set;
            const Object *fragments =
                object_get(set->shards[filler->rank].graph.root, "frozen_param_fragments");
            filler->buffers[i] = object_find(fragments, member->key);
            filler->files[i] = set->names[filler->rank];
        }
        FlatReader reader =
            flat_open(filler->arena, PACK_PIECES, filler->buffers, filler->files, checkpoint->model.sizes.dp);
        fill(filler, &reader, member);
        flat_close(&reader);
    }
}

/* Only the very first file lists them: as a dict from alias to owner, or formerly as such pairs. */
static void tie_shared(const Filler *filler)
{
    Checkpoint *checkpoint = filler->checkpoint;
    bool *is_partitioned = filler->is_filled;
    const ShardSet *set = checkpoint->model.templates.sets.items[0];
    const Object *shared = object_get(set->shards[0].graph.root, "shared_params");
    if (!object_is_container(shared))
        return;
    for (size_t i = 0; i < shared->members.count + shared->items.count; i++) {
        const Object *pair = object_at(shared, (int64_t)i);
        Member names = i < shared->members.count ? shared->members.items[i]
                                                 : (Member){object_at(pair, 0), object_at(pair, 1)};
        if (!object_text(names.key) || !object_text(names.value))
            refuse("%s: shared_params holds something other than names", set->names[0]);
        Param *alias = param_named(filler, object_text(names.key));
        Param *owner = param_named(filler, object_text(names.value));
        /* With PEFT the frozen base is left out, but for the empty entry of its tied head. */
        if (alias && !owner && object_is_none(object_get(set->shards[0].graph.root, "frozen_param_shapes")) &&
            name_is_of_peft(alias->name))
            is_partitioned[alias->index] = true;
        if (!alias || !owner || !alias->value.pieces || is_partitioned[alias->index] ||
            !is_partitioned[owner->index])
            continue;
        alias->value.pieces = owner->value.pieces;
        is_partitioned[alias->index] = true;
        param_tie(checkpoint->folder->arena, alias, owner);
    }
}

static bool *fill_weights(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const ShardSet *set = checkpoint->model.templates.sets.items[0];
    size_t count = checkpoint->model.params.count;
    size_t dp = (size_t)checkpoint->model.sizes.dp;
    ShardSet **zero = zero_open(checkpoint, set, 0, true);
    if (zero_find(checkpoint) != checkpoint->model.sizes.dp)
        refuse(
            "%s has model files for %zu data-parallel ranks, and optimizer files for %d; finish the save or "
            "restore the files",
            checkpoint->folder->label, dp, zero_find(checkpoint));

    Filler filler = {arena, checkpoint, .buffers = NEW_ARRAY(arena, Object *, dp),
                     .files = NEW_ARRAY(arena, const char *, dp), .is_filled = NEW_ARRAY(arena, bool, count)};
    FOR_EACH(param, checkpoint->model.params)
        map_set(arena, &filler.by_bare_name, name_unwrapped(arena, (*param)->name), *param);
    for (; filler.rank < set->ranks; filler.rank++) {
        filler.model = &set->shards[filler.rank];
        filler.file = set->names[filler.rank];
        memset(filler.is_filled, 0, count * sizeof(bool));
        fill_trained(&filler, zero);
        fill_frozen(&filler);
    }
    tie_shared(&filler);
    FOR_EACH(param, checkpoint->model.params) {
        const Logical *piece = (*param)->value.pieces ? (*param)->value.pieces[0] : NULL;
        if (piece && !filler.is_filled[(*param)->index] && piece->dtype->floating &&
            !shape_elements(&piece->shape))
            refuse("%s is empty in %s, and no ZeRO file has its values; save again with a newer DeepSpeed, "
                   "which keeps frozen and shared parameters",
                   (*param)->name, set->names[0]);
    }
    return filler.is_filled;
}

static void read_zero3(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    Zero3 *zero3 = checkpoint->model.templates.own;
    zero3->ranks = NEW_ARRAY(arena, DataRank, (size_t)checkpoint->model.sizes.dp);
    ShardSet *set = zero3_parse(checkpoint, 0)->set;
    own_ranks_require(checkpoint, set);
    zero3->is_partitioned = fill_weights(checkpoint);
    checkpoint_identify(checkpoint);
    autotp_read(checkpoint, set);
    zero3_join_buffers(checkpoint);
    checkpoint_join(checkpoint);
    zero3_join_rest(checkpoint);
    zero3->optimizer = zero_read(checkpoint, set, named_params(arena, set), 0);
    checkpoint->model.templates.ranks = rank_templates_new(arena, set, "module");
}

/* Without the optimizer, whose files hold the weights, they go in ordinary model files. */
static const char *default_writer(const Model *model, const View *view)
{
    const Zero3 *zero3 = model->templates.own;
    return view->drop_optimizer || !zero3->optimizer ? ranks_writer.name : zero3_writer.name;
}

/* Its families are those of the ordinary files, whose layout it therefore names. */
const Reader zero3_reader = {"ranks", find_zero3, read_zero3, .default_writer = default_writer,
                             .check_deferred = zero3_check_deferred};

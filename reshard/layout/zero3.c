/* DeepSpeed's ZeRO 3: one model file for each data- and tensor-parallel rank, in which every parameter is
 * empty. Trained weights exist only as master weights in the optimizer's files, frozen ones as fragments. */
#include "reshard/layout/zero3.h"
#include "reshard/family/pattern.h"
#include "reshard/layout/layout.h"
#include "reshard/optimizer/flat.h"
#include "reshard/optimizer/zero.h"

static const char MODEL_FILES[] = "zero_pp_rank_{dp}_mp_rank_{rank}_model_states.pt";
static const char PLAIN_FILES[] = "mp_rank_{rank:02}_model_states.pt";

static void find_zero3(Folder *folder)
{
    Checkpoint *checkpoint = NULL;
    FOR_EACH(name, folder->names) {
        Match match;
        if (!pattern_match(MODEL_FILES, name->name, &match))
            continue;
        if (!checkpoint)
            checkpoint = checkpoint_add(folder, &zero3_layout, NEW(folder->arena, Zero3));
        checkpoint->pattern = PLAIN_FILES;
        int64_t rank = match_number(&match, "rank");
        int64_t dp = match_number(&match, "dp");
        if (rank >= MAX_RANKS || dp >= MAX_RANKS)
            refuse("%s%s: a checkpoint may have at most %d ranks", folder->label, name->name, MAX_RANKS);
        checkpoint->sizes.mp = rank < checkpoint->sizes.mp ? checkpoint->sizes.mp : (int)rank + 1;
        checkpoint->sizes.dp = dp < checkpoint->sizes.dp ? checkpoint->sizes.dp : (int)dp + 1;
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
    Object **parts; /* of one flat buffer, and the files they are in */
    const char **files;
    bool *is_filled; /* by the index of a param */
} Filler;

static Param *empty_param(const Filler *filler, const char *name)
{
    Param *param = map_get(&filler->checkpoint->model.by_name, name);
    if (!param || !param->pieces || filler->is_filled[param->index] ||
        !dtype_is_computable(param->pieces[filler->rank]->dtype))
        refuse("%s lists a parameter %s that `module` has no place for", filler->file, name);
    filler->is_filled[param->index] = true;
    return param;
}

static void fill(const Filler *filler, FlatReader *reader, const Member *named_shape)
{
    Shape shape;
    Param *param = empty_param(filler, zero_named_shape(named_shape, filler->file, &shape));
    param->pieces[filler->rank] =
        flat_take(filler->arena, reader, &shape, param->pieces[filler->rank]->dtype);
}

static FlatReader open_masters(const Filler *filler, ShardSet *const *zero, size_t buffer)
{
    int dp = filler->checkpoint->sizes.dp;
    for (int i = 0; i < dp; i++) {
        const Object *root = zero[i]->shards[filler->rank].document.root;
        filler->parts[i] =
            object_at(object_path(root, "optimizer_state_dict.fp32_flat_groups"), (int64_t)buffer);
        filler->files[i] = zero[i]->names[filler->rank];
    }
    return flat_open(filler->arena, PACK_PIECES, filler->parts, filler->files, dp);
}

static void fill_trained(const Filler *filler, ShardSet *const *zero)
{
    const Object *lists = zero_param_shapes(filler->arena, filler->model, &zero[0]->shards[filler->rank]);
    if (!lists)
        refuse("%s has no param_shapes, so nothing tells what the ZeRO files hold", filler->file);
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
    const Object *shapes = object_get(filler->model->document.root, "frozen_param_shapes");
    if (!object_is_mapping(shapes))
        return;
    FOR_EACH(member, shapes->members) {
        for (int i = 0; i < checkpoint->sizes.dp; i++) {
            const ShardSet *set = zero3_parse(checkpoint, i)->set;
            const Object *fragments =
                object_get(set->shards[filler->rank].document.root, "frozen_param_fragments");
            filler->parts[i] = object_find(fragments, member->key);
            filler->files[i] = set->names[filler->rank];
        }
        FlatReader reader =
            flat_open(filler->arena, PACK_PIECES, filler->parts, filler->files, checkpoint->sizes.dp);
        fill(filler, &reader, member);
        flat_close(&reader);
    }
}

/* Only the very first file lists them: as a dict from alias to owner, or formerly as such pairs. */
static void tie_shared(Checkpoint *checkpoint, bool *is_partitioned)
{
    const ShardSet *set = checkpoint->sets.items[0];
    const Object *shared = object_get(set->shards[0].document.root, "shared_params");
    if (!object_is_container(shared))
        return;
    for (size_t i = 0; i < shared->members.count + shared->items.count; i++) {
        const Object *pair = object_at(shared, (int64_t)i);
        Member names = i < shared->members.count ? shared->members.items[i]
                                                 : (Member){object_at(pair, 0), object_at(pair, 1)};
        if (!object_text(names.key) || !object_text(names.value))
            refuse("%s: shared_params holds something other than names", set->names[0]);
        Param *alias = map_get(&checkpoint->model.by_name, object_text(names.key));
        Param *owner = map_get(&checkpoint->model.by_name, object_text(names.value));
        if (!alias || !owner || !alias->pieces || is_partitioned[alias->index] ||
            !is_partitioned[owner->index])
            continue;
        alias->pieces = owner->pieces;
        is_partitioned[alias->index] = true;
        param_tie(checkpoint->folder->arena, alias, owner);
    }
}

static bool *fill_weights(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const ShardSet *set = checkpoint->sets.items[0];
    size_t count = checkpoint->model.params.count;
    size_t dp = (size_t)checkpoint->sizes.dp;
    ShardSet **zero = zero_open(checkpoint, set, 0, true);
    if (zero_find(checkpoint) != checkpoint->sizes.dp)
        refuse(
            "%s has model files for %zu data-parallel ranks, and optimizer files for %d; finish the save or "
            "restore the files",
            checkpoint->folder->label, dp, zero_find(checkpoint));

    Filler filler = {arena, checkpoint, .parts = NEW_ARRAY(arena, Object *, dp),
                     .files = NEW_ARRAY(arena, const char *, dp), .is_filled = NEW_ARRAY(arena, bool, count)};
    for (; filler.rank < set->ranks; filler.rank++) {
        filler.model = &set->shards[filler.rank];
        filler.file = set->names[filler.rank];
        memset(filler.is_filled, 0, count * sizeof(bool));
        fill_trained(&filler, zero);
        fill_frozen(&filler);
    }
    tie_shared(checkpoint, filler.is_filled);
    FOR_EACH(param, checkpoint->model.params) {
        const Logical *piece = (*param)->pieces ? (*param)->pieces[0] : NULL;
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
    Zero3 *zero3 = checkpoint->state;
    zero3->ranks = NEW_ARRAY(arena, DataRank, (size_t)checkpoint->sizes.dp);
    ShardSet *set = zero3_parse(checkpoint, 0)->set;
    zero3->is_partitioned = fill_weights(checkpoint);
    checkpoint_identify(checkpoint);
    zero3_join_buffers(checkpoint);
    checkpoint_lift(checkpoint);
    zero3_join_rest(checkpoint);
    zero3->optimizer =
        optimizer_read(checkpoint, &(OptimizerSource){set, "optimizer", holdings_of(arena, set), 0});
}

/* ---- Placing ---- */

/* With no whole tensor, an entry is written as it was stored: empty. Private state is that of the
 * data-parallel rank. */
static const Param *entry_for(Arena *arena, const Zero3 *zero3, int dp, const Param *param, bool stays_empty)
{
    const Model *model = zero3->ranks[dp].model;
    bool is_partitioned = zero3->is_partitioned[param->index];
    if (is_partitioned ? !stays_empty : param->cut.copies != COPIES_OWN || !model)
        return param;
    Param *entry = arena_copy(arena, param, sizeof *param);
    if (is_partitioned) {
        entry->whole = NULL;
    } else {
        const Param *own = map_get(&model->by_name, param->name);
        entry->stored = own->stored;
        entry->pieces = own->pieces;
        entry->tied = NULL;
    }
    return entry;
}

/* With no plan for the optimizer, an ordinary model file with whole weights. */
static const Recipe *build_model_file(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    const Checkpoint *checkpoint = plan->checkpoint;
    const Zero3 *zero3 = checkpoint->state;
    const StagePlan *optimizer = file->subject;
    int dp = source_rank(file->place.dp, plan->sizes.dp, checkpoint->sizes.dp);
    int from = source_rank(file->place.mp, plan->sizes.mp, checkpoint->sizes.mp);
    Writer *writer = writer_begin(arena, plan, zero3_files_for(arena, checkpoint, dp, from), file->place.mp);
    Object *weights = writer_weights(writer, "module");
    FOR_EACH(param, checkpoint->model.params)
        writer_put(writer, weights, entry_for(arena, zero3, dp, *param, optimizer != NULL), NULL);
    if (optimizer)
        zero_describe(writer, optimizer, file->place.dp);
    else
        optimizer_put(writer, NULL);
    return writer_finish(writer);
}

static void place_zero3(Plan *plan)
{
    Arena *arena = plan->arena;
    const Checkpoint *checkpoint = plan->checkpoint;
    const Zero3 *zero3 = checkpoint->state;
    plan_allow_only(plan, "dp");
    const StagePlan *optimizer =
        optimizer_plan(plan, &(OptimizerTarget){.like = zero3->optimizer,
                                                .holdings = holdings_of(arena, checkpoint->sets.items[0])});
    for (int dp = 0; dp < (optimizer ? plan->sizes.dp : 1); dp++)
        for (int rank = 0; rank < plan->sizes.mp; rank++)
            plan_add(plan, (VirtualFile){
                               .path = optimizer ? zero3_file_name(arena, dp, rank)
                                                 : arena_printf(arena, "mp_rank_%02d_model_states.pt", rank),
                               .build = build_model_file,
                               .subject = optimizer,
                               .place = {.mp = rank, .dp = dp},
                               .rank = optimizer ? arena_printf(arena, "mp=%d,dp=%d", rank, dp)
                                                 : arena_printf(arena, "mp=%d", rank)});
}

/* Its families are those of the ordinary files, whose name it therefore shares. */
const Layout zero3_layout = {.name = "ranks", .find = find_zero3, .read = read_zero3, .place = place_zero3};

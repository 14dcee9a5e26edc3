/* distrib_optim.pt. For each chunk it has flat buffers of master weights and moments, with no names:
 *
 *     {"buckets_coalesced": True, 0: {(param type, gradient type): {"param": ..., "numel_unpadded": n}}, 1:
 * ...}
 *
 * A buffer holds the chunk's parameters in reverse. A job pads each to a multiple of 64 elements unless a
 * bucket ends there, and where buckets end depends on settings that no file records. So the order is certain
 * exactly when nothing needs padding.
 */
#include <inttypes.h>

#include "reshard/layout/megatron_optimizer.h"

enum { ALIGNMENT = 64, KINDS = 3 };

static const char *const kinds[KINDS] = {"param", "exp_avg", "exp_avg_sq"};
static const char FILE_NAME[] = "distrib_optim.pt";

struct Distributed {
    ShardSet **sets;                 /* like the checkpoint's */
    const Object *types;             /* the key of every buffer */
    const Logical *(*wholes)[KINDS]; /* by the index of a param */
};

/* Every expert rank has the same dense parameters, and the first saves their state. */
static bool is_saved(Part part, int expert_rank)
{
    return part == PART_EXPERTS || expert_rank == 0;
}

static Cut kind_cut(int kind, const Cut *of_param)
{
    return kind ? moment_cut(of_param) : *of_param;
}

/* ---- Reading ---- */

Distributed *megatron_distributed_open(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    Distributed *distributed = NEW(arena, Distributed);
    distributed->sets = NEW_ARRAY(arena, ShardSet *, checkpoint->sets.count);
    for (size_t i = 0; i < checkpoint->sets.count; i++) {
        const ShardSet *set = checkpoint->sets.items[i];
        Strings paths = {0};
        for (int rank = 0; rank < set->ranks; rank++) {
            PUSH(arena, paths, path_join(arena, path_parent(arena, set->shards[rank].file), FILE_NAME));
            /* This makes the scan stale once a missing file appears. */
            folder_neighbour(folder, paths.items[rank]);
        }
        distributed->sets[i] = folder_open_shards(folder, paths.items, set->ranks);
    }
    return distributed;
}

typedef struct {
    Arena *arena;
    const Checkpoint *checkpoint;
    Distributed *distributed;
    const ShardSet *set;
    Part part;
} Lifter;

static const Object *buffers_of(const Lifter *lifter, int rank)
{
    const Object *root = lifter->set->shards[rank].document.root;
    const Object *buffers = lifter->checkpoint->sizes.ep > 1 ? object_at(root, lifter->part) : root;
    if (!value_is_true(object_get(buffers, "buckets_coalesced")))
        refuse("%s is not in the one form whose order is known, with buckets_coalesced",
               lifter->set->names[rank]);
    return buffers;
}

static const Recipe *buffer_bytes(const Lifter *lifter, int rank, int index, int kind, int64_t elements)
{
    const Object *by_types = object_at(buffers_of(lifter, rank), index);
    const Member *buffer =
        object_is_mapping(by_types) && by_types->members.count == 1 ? by_types->members.items : NULL;
    const Tensor *flat = buffer ? object_as_tensor(object_get(buffer->value, kinds[kind])) : NULL;
    if (flat && !lifter->distributed->types)
        lifter->distributed->types = buffer->key;
    if (!flat || flat->dtype != FLOAT32 || flat->flags || !object_is_mapping(buffer->value) ||
        buffer->value->members.count != KINDS + 1 || !object_equal(buffer->key, lifter->distributed->types))
        refuse("%s does not hold one buffer of Adam's state for each chunk, so its order is not known",
               lifter->set->names[rank]);
    if (flat->shape.axes != 1 || flat->shape.size[0] != elements)
        refuse("%s names no tensor, and has a buffer of %" PRId64 " elements for parameters of %" PRId64
               ", so some are padded or frozen and their places are not certain",
               lifter->set->names[rank], shape_elements(&flat->shape), elements);
    return logical_bytes(lifter->arena, logical_stored(lifter->arena, flat));
}

static void lift_buffer(const Lifter *lifter, int index, int kind, const Params *params)
{
    Arena *arena = lifter->arena;
    int ranks = lifter->set->ranks;
    int64_t end = 0;
    FOR_EACH(param, *params)
        end += shape_elements(&(*param)->pieces[0]->shape);
    const Recipe **flats = NEW_ARRAY(arena, const Recipe *, (size_t)ranks);
    for (int rank = 0; rank < ranks; rank++)
        flats[rank] = buffer_bytes(lifter, rank, index, kind, end);

    FOR_EACH(entry, *params) {
        const Param *param = *entry;
        const Shape *shape = &param->pieces[0]->shape;
        end -= shape_elements(shape);
        const Logical **whole = &lifter->distributed->wholes[param->index][kind];
        if (*whole)
            continue;
        const Logical **pieces = NEW_ARRAY(arena, const Logical *, (size_t)ranks);
        for (int rank = 0; rank < ranks; rank++)
            pieces[rank] = logical_flat(arena,
                                        recipe_slice(arena, flats[rank], (uint64_t)end * FLOAT32->size,
                                                     (uint64_t)shape_elements(shape) * FLOAT32->size),
                                        FLOAT32, shape);
        Cut cut = kind_cut(kind, &param->cut);
        *whole =
            cut_join(arena, &cut, pieces, ranks, lifter->checkpoint->folder->site->options->source.replicas,
                     arena_printf(arena, "%s of %s of %s", kinds[kind], param->name, lifter->set->names[0]));
    }
}

static void lift_part(const Lifter *lifter, int stage, int expert_rank)
{
    const Checkpoint *checkpoint = lifter->checkpoint;
    int index = 0;
    for (int round = 0; round < checkpoint->sizes.vpp; round++) {
        Params params = megatron_trained(lifter->arena, checkpoint->family, &checkpoint->sizes,
                                         megatron_chunk(checkpoint, stage, round, expert_rank), lifter->part);
        for (int kind = 0; params.count && kind < KINDS; kind++)
            lift_buffer(lifter, index, kind, &params);
        index += params.count > 0;
    }
    if (index && object_at(buffers_of(lifter, 0), index))
        refuse("%s has more buffers than its stage has chunks, so its order is not known",
               lifter->set->names[0]);
}

void megatron_distributed_lift(const Checkpoint *checkpoint, Distributed *distributed)
{
    Arena *arena = checkpoint->folder->arena;
    const Grid *sizes = &checkpoint->sizes;
    distributed->wholes = arena_alloc(arena, checkpoint->model.params.count, sizeof *distributed->wholes);
    for (int set = 0; set < sizes->pp * sizes->ep; set++) {
        for (int part = 0; part < megatron_parts(sizes); part++) {
            Lifter lifter = {arena, checkpoint, distributed, distributed->sets[set], (Part)part};
            if (is_saved(lifter.part, set % sizes->ep))
                lift_part(&lifter, set / sizes->ep, set % sizes->ep);
        }
    }
}

/* ---- Writing ---- */

typedef struct {
    const Distributed *distributed;
    VECTOR(Params) buffers[PART_EXPERTS + 1];
} Contents;

static Object *compose_buffer(Arena *arena, const VirtualFile *file, const Params *params)
{
    const Plan *plan = file->plan;
    const Distributed *distributed = ((const Contents *)file->subject)->distributed;
    const Recipe **parts = NEW_ARRAY(arena, const Recipe *, params->count);
    Object *buffer = object_container(arena, OBJECT_DICT);
    Shape shape = {.axes = 1};
    for (int kind = 0; kind < KINDS; kind++) {
        for (size_t i = 0; i < params->count; i++) {
            size_t index = params->items[params->count - 1 - i]->index;
            Cut cut = kind_cut(kind, &plan->cuts[index]);
            parts[i] = logical_bytes(arena, cut_piece(arena, &cut, distributed->wholes[index][kind],
                                                      file->place.mp, plan->sizes.mp));
        }
        const Recipe *flat = recipe_concat(arena, parts, params->count);
        shape.size[0] = (int64_t)(recipe_size(flat) / FLOAT32->size);
        object_set(arena, buffer, kinds[kind],
                   object_tensor(arena, object_storage(arena, FLOAT32, flat), &shape));
    }
    object_set(arena, buffer, "numel_unpadded", object_int(arena, shape.size[0]));
    Object *by_types = object_container(arena, OBJECT_DICT);
    object_put(arena, by_types, object_clone(arena, distributed->types, NULL), buffer);
    return by_types;
}

static Object *compose_part(Arena *arena, const VirtualFile *file, Part part)
{
    const Contents *contents = file->subject;
    if (!is_saved(part, file->place.ep))
        return object_none(arena);
    Object *buffers = object_container(arena, OBJECT_DICT);
    object_set(arena, buffers, "buckets_coalesced", object_bool(arena, true));
    for (size_t i = 0; i < contents->buffers[part].count; i++)
        object_put(arena, buffers, object_int(arena, (int64_t)i),
                   compose_buffer(arena, file, &contents->buffers[part].items[i]));
    return buffers;
}

static const Recipe *build_state(Arena *arena, const VirtualFile *file)
{
    const Contents *contents = file->subject;
    Document document = contents->distributed->sets[0]->shards[0].document;
    document.root = compose_part(arena, file, PART_DENSE);
    if (file->plan->sizes.ep > 1) {
        Object *both = object_container(arena, OBJECT_LIST);
        object_append(arena, both, document.root);
        object_append(arena, both, compose_part(arena, file, PART_EXPERTS));
        document.root = both;
    }
    return torch_write(arena, document, !file->plan->checkpoint->folder->site->options->no_crc);
}

static const Recipe *build_copy(Arena *arena, const VirtualFile *file)
{
    return recipe_source(arena, ((const ShardSet *)file->subject)->shards[file->place.mp].source);
}

static void check_unpadded(const Plan *plan, const Distributed *distributed, const Params *params)
{
    Arena *arena = plan->arena;
    FOR_EACH(param, *params) {
        const Logical *whole = distributed->wholes[(*param)->index][0];
        const Logical *piece = cut_piece(arena, &plan->cuts[(*param)->index], whole, 0, plan->sizes.mp);
        /* Nothing follows the first parameter. */
        if (param != params->items && shape_elements(&piece->shape) % ALIGNMENT)
            plan_refuse_size(
                "%s: at mp=%d a job would pad %s %s in %s, by an amount that no file tells; leave "
                "the optimizer's state out with optimizer=drop",
                plan->checkpoint->folder->label, plan->sizes.mp, (*param)->name,
                shape_text(arena, &piece->shape), FILE_NAME);
    }
}

static const Contents *plan_contents(Plan *plan, const Distributed *distributed, const Params *rounds)
{
    Contents *contents = NEW(plan->arena, Contents);
    contents->distributed = distributed;
    for (int part = 0; part < megatron_parts(&plan->sizes); part++) {
        for (int round = 0; round < plan->sizes.vpp; round++) {
            Params params = megatron_trained(plan->arena, plan->checkpoint->family, &plan->sizes,
                                             &rounds[round], (Part)part);
            check_unpadded(plan, distributed, &params);
            if (params.count)
                PUSH(plan->arena, contents->buffers[part], params);
        }
    }
    return contents;
}

void megatron_distributed_place(Plan *plan, const Distributed *distributed, Grid place, const Params *rounds)
{
    Arena *arena = plan->arena;
    const void *subject = rounds ? (const void *)plan_contents(plan, distributed, rounds)
                                 : distributed->sets[place.pp * plan->sizes.ep + place.ep];
    for (place.mp = 0; place.mp < plan->sizes.mp; place.mp++)
        plan_add(plan, (VirtualFile){
                           .path = path_join(arena, megatron_folder(arena, &plan->sizes, &place), FILE_NAME),
                           .build = rounds ? build_state : build_copy,
                           .subject = subject,
                           .place = place,
                           .rank = megatron_place_text(arena, &plan->sizes, &place)});
}

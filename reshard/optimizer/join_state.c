/* From one stage's pickled optimizers to whole tensors, parameter by parameter. */
#include "reshard/optimizer/state.h"
#include "reshard/tensor/flat.h"

enum { MAX_ENTRY_SIZE = 64 };

typedef struct {
    Arena *arena;
    StageState *stage;
    Replicas replicas;
    size_t index;
    Trained *members; /* of that index, in the order they are stored */
    size_t count;
    Team team;
} Joiner;

/* Here `dp` counts within the team. */
static const Saved *file_at(const Joiner *joiner, int dp, int rank)
{
    return saved_at(joiner->stage, team_rank(joiner->team, dp), rank);
}

static const Index *index_at(const Joiner *joiner, int dp, int rank)
{
    return &file_at(joiner, dp, rank)->indices.items[joiner->index];
}

static const char *key_text(Arena *arena, const Object *key)
{
    return key ? value_text(arena, key) : "the master copy";
}

size_t *round_robin_order(Arena *arena, size_t count, int dp)
{
    size_t *order = NEW_ARRAY(arena, size_t, count);
    size_t place = 0;
    for (size_t first = 0; first < (size_t)dp && first < count; first++)
        for (size_t i = first; i < count; i += (size_t)dp)
            order[place++] = i;
    return order;
}

/* ---- The files ---- */

static bool is_alike(const Saved *a, const Saved *b)
{
    if (!saved_same_form(a, b) || a->groups.count != b->groups.count || a->indices.count != b->indices.count)
        return false;
    for (size_t i = 0; i < a->indices.count; i++) {
        const Index *one = &a->indices.items[i];
        const Index *other = &b->indices.items[i];
        if (one->group != other->group || !one->entry != !other->entry ||
            (one->entry && one->entry->members.count != other->entry->members.count))
            return false;
    }
    return true;
}

static void parse_files(Arena *arena, StageState *stage)
{
    Saved *saved = stage->saved = NEW_ARRAY(arena, Saved, (size_t)stage->dp * (size_t)stage->mp);
    for (int dp = 0; dp < stage->dp; dp++) {
        const ShardSet *set = stage->source.partitions ? stage->source.partitions[dp] : stage->source.set;
        for (int rank = 0; rank < stage->mp; rank++, saved++) {
            *saved = saved_parse(arena, set, rank, stage->source.partitions);
            if (!is_alike(saved, stage->saved))
                refuse_code(MIXED_SAVES, "the optimizers of %s and %s are not alike; restore the right file",
                            stage->saved->file, saved->file);
        }
    }
    const char *stray = stray_tensor(arena, stage->saved->object, stage->saved);
    if (stray)
        refuse("%s: ckptfs does not know how to cut the optimizer's tensor %s", stage->saved->file, stray);
}

/* Compares tensors by their CRCs, so that no data is read. */
static bool is_known_to_differ(const Object *first, const Object *other)
{
    const Tensor *tensors[2] = {object_as_tensor(first), object_as_tensor(other)};
    uint32_t crcs[2];
    return !object_equal(first, other) ||
           (tensors[0] && tensors[1] && recipe_known_crc(tensors[0]->storage->data, &crcs[0]) &&
            recipe_known_crc(tensors[1]->storage->data, &crcs[1]) && crcs[0] && crcs[0] != crcs[1]);
}

/* The first file whose value under `key` is known to differ from that of the first file, or NULL. */
static const Saved *find_differing(const Joiner *joiner, const Object *key)
{
    const StageState *stage = joiner->stage;
    const Object *first = index_value(index_at(joiner, 0, 0), key);
    for (int i = 0; i < stage->dp * stage->mp; i++)
        if (is_known_to_differ(first, index_value(&stage->saved[i].indices.items[joiner->index], key)))
            return &stage->saved[i];
    return NULL;
}

/* A file from another step has the same shapes, so compare the step counts. */
static void check_step(const Joiner *joiner, const Object *key)
{
    const Saved *other = joiner->replicas == REPLICAS_CHECK ? find_differing(joiner, key) : NULL;
    if (other)
        refuse_code(MIXED_SAVES, "%s and %s were saved at different steps; restore the right file",
                    joiner->stage->saved->file, other->file);
}

static bool is_other_step(const Object *first, const Object *other)
{
    const Object *steps[2] = {object_get(first, "step"), object_get(other, "step")};
    return !first != !other || !steps[0] != !steps[1] || (steps[0] && is_known_to_differ(steps[0], steps[1]));
}

/* Without ZeRO every expert rank has its own copy of the dense parameters' state. Some optimizers count their
 * steps in the group. */
static void check_copied_step(const Joiner *joiner)
{
    const StageState *stage = joiner->stage;
    const Trained *member = joiner->members;
    const Object *options = optimizer_group_of(stage, member->param);
    const Index *index = index_at(joiner, 0, 0);
    if (options && joiner->replicas != REPLICAS_FIRST &&
        (is_other_step(member->entry, index->entry) ||
         is_other_step(options, stage->saved->groups.items[index->group])))
        refuse_code(MIXED_SAVES, "%s and %s were saved at different steps; restore the right file",
                    stage->optimizer->first->saved->file, stage->saved->file);
}

/* ---- One tensor of one index ---- */

static void take_shaped(const Joiner *joiner, State *state, int rank)
{
    Arena *arena = joiner->arena;
    const Param *param = joiner->members->param;
    const Tensor *tensor = object_as_tensor(index_value(index_at(joiner, 0, rank), state->key));
    if (!tensor || tensor->flags || !tensor->dtype->floating ||
        !shape_equal(tensor->shape, &param->value.pieces[rank]->shape))
        refuse(
            "%s: %s of %s is not a floating-point tensor of shape %s; factored and 8-bit state cannot be cut",
            saved_at(joiner->stage, 0, rank)->file, key_text(arena, state->key), param->name,
            shape_text(arena, &param->value.pieces[rank]->shape));
    state->stored = index_value(index_at(joiner, 0, 0), state->key);
    state->value.pieces[rank] = logical_stored(arena, tensor);
}

/* The buffers of `count` data-parallel ranks from `first` on. */
static FlatReader open_buffers(const Joiner *joiner, Packing packing, const Object *key, int rank, int first,
                               int count)
{
    Object **buffers = NEW_ARRAY(joiner->arena, Object *, (size_t)count);
    const char **files = NEW_ARRAY(joiner->arena, const char *, (size_t)count);
    for (int i = 0; i < count; i++) {
        buffers[i] = index_value(index_at(joiner, first + i, rank), key);
        files[i] = file_at(joiner, first + i, rank)->file;
    }
    return flat_open(joiner->arena, packing, buffers, files, count);
}

static const Shape *member_shape(const Joiner *joiner, size_t member, int rank)
{
    return &joiner->members[member].param->value.pieces[rank]->shape;
}

static void take_packed(const Joiner *joiner, State *states, int rank)
{
    FlatReader reader =
        open_buffers(joiner, packing_of(joiner->stage), states->key, rank, 0, joiner->team.count);
    for (size_t i = 0; i < joiner->count; i++)
        states[i].value.pieces[rank] =
            flat_take(joiner->arena, &reader, member_shape(joiner, i, rank), reader.dtype);
    flat_close(&reader);
}

/* Ranks that share a parameter both update all of its momentum, so the first one's serves. */
static void take_unsplit(const Joiner *joiner, State *states, int rank)
{
    int64_t partition = shape_elements(object_as_tensor(index_at(joiner, 0, rank)->master)->shape);
    for (int dp = 0; dp < joiner->team.count; dp++) {
        FlatReader reader = open_buffers(joiner, PACK_GROUP, states->key, rank, dp, 1);
        int64_t start = 0;
        for (size_t i = 0; i < joiner->count; start += shape_elements(member_shape(joiner, i++, rank))) {
            const Shape *shape = member_shape(joiner, i, rank);
            if (!flat_touches(partition, dp, start, shape_elements(shape)))
                continue;
            const Logical *piece = flat_take(joiner->arena, &reader, shape, reader.dtype);
            if (!states[i].value.pieces[rank])
                states[i].value.pieces[rank] = piece;
        }
        flat_close(&reader);
    }
}

/* Muon's momentum has the name of SGD's, but not its layout. The group's options show which it is. */
static bool is_unsplit(const Joiner *joiner, const Object *key)
{
    const StageState *stage = joiner->stage;
    if (packing_of(stage) != PACK_PARTITION || !object_matches(key, "momentum_buffer"))
        return false;
    const Object *options = stage->saved->groups.items[index_at(joiner, 0, 0)->group];
    if (value_is_true(object_get(options, "use_muon")))
        return true;
    Verdict *verdict = &stage->optimizer->verdict;
    if (!object_get(options, "dampening") && !object_get(options, "centered") && !verdict->doubt)
        verdict->doubt = arena_printf(joiner->arena,
                                      "%s: no file records which optimizer saved its momentum_buffer; ckptfs "
                                      "partitions it as SGD's, which is wrong for Muon",
                                      stage->saved->file);
    return false;
}

static void check_pieces(const Joiner *joiner, const State *state, const Param *param)
{
    for (int rank = 0; rank < joiner->stage->mp; rank++)
        if (!state->value.pieces[rank] || state->value.pieces[rank]->dtype != state->value.pieces[0]->dtype)
            refuse(
                "%s: %s of %s is missing, or of another type than on the first rank; restore the right file",
                saved_at(joiner->stage, 0, rank)->file, key_text(joiner->arena, state->key), param->name);
}

static void join_state(const Joiner *joiner, Object *key)
{
    Arena *arena = joiner->arena;
    const StageState *stage = joiner->stage;
    bool unsplit = is_unsplit(joiner, key);
    State *states = NEW_ARRAY(arena, State, joiner->count);
    for (size_t i = 0; i < joiner->count; i++)
        states[i] = (State){.key = key,
                            .value.pieces = NEW_ARRAY(arena, const Logical *, (size_t)stage->mp),
                            .is_unsplit = unsplit};
    for (int rank = 0; rank < stage->mp; rank++)
        (packing_of(stage) == PACK_NONE ? take_shaped
         : unsplit                      ? take_unsplit
                                        : take_packed)(joiner, states, rank);

    for (size_t i = 0; i < joiner->count; i++) {
        const Param *param = joiner->members[i].param;
        check_pieces(joiner, &states[i], param);

        const char *label =
            arena_printf(arena, "%s of %s of %s", key_text(arena, key), param->name, stage->saved->file);
        states[i].value.whole = cut_join(arena, state_cut(&states[i], param->cut), states[i].value.pieces,
                                         stage->mp, joiner->replicas, label);
        if (!joiner->members[i].is_copy)
            param_add_state(arena, param, states[i]);
    }
}

/* ---- One index ---- */

/* Whether it is a count or the like, which every rank gets as it is. */
static bool is_scalar(const Joiner *joiner, const Member *member)
{
    const Tensor *tensor = object_as_tensor(member->value);
    if (!tensor)
        return !stray_tensor(joiner->arena, member->value, NULL);
    if (object_matches(member->key, "step"))
        return shape_elements(tensor->shape) == 1;
    if (packing_of(joiner->stage) != PACK_NONE)
        return !tensor->shape->axes;
    return shape_elements(tensor->shape) == 1 &&
           !shape_equal(tensor->shape, &joiner->members->param->value.pieces[0]->shape);
}

static void join_value(const Joiner *joiner, const Member *member)
{
    StateValue value = {key_text(joiner->arena, member->key), FORM_SHAPED, NULL, joiner->members->param->name,
                        joiner->stage->saved->file};
    if (is_scalar(joiner, member)) {
        value.form = find_differing(joiner, member->key) ? FORM_OWN_SCALAR : FORM_SCALAR;
    } else {
        join_state(joiner, member->key);
        value.dtype = object_as_tensor(member->value)->dtype;
    }
    /* SGD without momentum keeps None in its place. */
    if (value.form != FORM_SCALAR || !object_is_none(member->value))
        verdict_add(joiner->arena, &joiner->stage->optimizer->verdict, &value);
}

static void join_index(const Joiner *joiner)
{
    const Index *index = index_at(joiner, 0, 0);
    if (index->master)
        join_state(joiner, NULL);
    if (!index->entry)
        return;
    if (index->entry->members.count > MAX_ENTRY_SIZE)
        refuse("%s: the optimizer keeps too many values for one parameter", joiner->stage->saved->file);
    FOR_EACH(member, index->entry->members) {
        if (object_matches(member->key, "step"))
            check_step(joiner, member->key);
        join_value(joiner, member);
    }
}

/* Where parameters of full precision stand among the others, only the others have master weights. */
static void assign_masters(Saved *saved, const NamedParams *indices)
{
    for (size_t i = 0, taken = 0; i < saved->indices.count; i++) {
        Index *index = &saved->indices.items[i];
        const Object *masters = saved_groups_masters(saved, index->group);
        if (masters && indices[i].items->param->value.pieces[0]->dtype != FLOAT32)
            index->master = object_at(masters, (int64_t)taken++);
        if (i + 1 < saved->indices.count && index[1].group == index->group)
            continue;
        if (masters && taken != masters->items.count)
            refuse("%s: group %zu has %zu master weights for %zu parameters in half precision", saved->file,
                   index->group, masters->items.count, taken);
        taken = 0;
    }
}

static Trained *begin_members(Arena *arena, const StageState *stage, const NamedParams *params,
                              const Index *index)
{
    const Group *group = &stage->groups.items[index->group];
    const Object *labels = packing_of(stage) == PACK_NONE ? object_get(group->options, "param_names") : NULL;
    const char *label = object_text(object_at(labels, (int64_t)group->members.count));
    Trained *members = NEW_ARRAY(arena, Trained, params->count);
    for (size_t i = 0; i < params->count; i++) {
        const NamedParam *named = &params->items[i];
        if (!named->param->value.whole || !named->param->value.pieces || named->param->ranks != stage->mp)
            refuse("%s has optimizer state for %s, which is not a tensor of its ranks", stage->saved->file,
                   named->name);
        const Param *owner = param_owner(named->param);
        const Trained *first = map_get_at(&stage->optimizer->trained, owner);
        members[i] = (Trained){named->param, named->name, label, first ? first->entry : index->entry,
                               .is_copy = first || owner->state.count};
    }
    return members;
}

/* State hangs on the tensor, so two parameters that share their data would get the same. */
static void check_distinct(Arena *arena, const StageState *stage, const NamedParams *indices)
{
    Map seen = {0};
    for (size_t index = 0; index < stage->saved->indices.count; index++)
        FOR_EACH(named, indices[index]) {
            const NamedParam *earlier = map_get_at(&seen, param_owner(named->param));
            if (earlier)
                refuse("%s has separate optimizer state for %s and %s, though they share their data",
                       stage->saved->file, earlier->name, named->name);
            map_set_at(arena, &seen, param_owner(named->param), named);
        }
}

static void add_to_group(const Joiner *joiner, Group *group)
{
    const StageState *stage = joiner->stage;
    const size_t *order =
        round_robin_order(joiner->arena, joiner->count, stage->format.round_robin ? joiner->team.count : 1);
    size_t first = group->members.count;
    for (size_t i = 0; i < joiner->count; i++)
        PUSH(joiner->arena, group->members, joiner->members[i]);
    for (size_t i = 0; i < joiner->count; i++)
        group->members.items[first + order[i]] = joiner->members[i];
}

void stage_join(Arena *arena, const Model *model, StageState *stage)
{
    parse_files(arena, stage);
    const NamedParams *indices =
        (stage->source.list_params ? stage->source.list_params : match_params)(arena, model, stage);
    Arena *scratch = arena_child(arena);
    check_distinct(scratch, stage, indices);
    arena_clear(scratch);
    for (int rank = 0; packing_of(stage) == PACK_NONE && rank < stage->mp; rank++)
        assign_masters(&stage->saved[rank], indices);
    FOR_EACH(options, stage->saved->groups)
        PUSH(arena, stage->groups, (Group){.options = *options});

    Joiner joiner = {arena, stage, .replicas = model->options->replicas};
    for (; joiner.index < stage->saved->indices.count; joiner.index++) {
        joiner.team = index_team(stage, joiner.index);
        const Index *index = index_at(&joiner, 0, 0);
        joiner.members = begin_members(arena, stage, &indices[joiner.index], index);
        joiner.count = indices[joiner.index].count;
        if (!joiner.count)
            refuse("%s has a flat buffer that holds no parameter", stage->saved->file);
        if (model->has_expert_files && !stage->source.partitions)
            check_copied_step(&joiner);
        /* The first expert rank has read the buffers that all of them divide. */
        if (!stage->source.experts.first || joiner.team.first)
            join_index(&joiner);
        add_to_group(&joiner, &stage->groups.items[index->group]);
    }
}

/* Reading Megatron's torch_dist format as the model that a job with one rank would hold.
 *
 *     decoder.layers.mlp.linear_fc1.weight                    [layers, rows, columns]
 *     decoder.layers.mlp.experts.experts.linear_fc1.weight    [layers, experts, rows, columns]
 *     decoder.layers.mlp.linear_fc1._extra_state/shard_3_12   an object: layer 3 of 12
 *
 * A name that already has its layer's or expert's number has no axis for it. The names of the model's
 * entries come from the "torch_dist" section of the rules.
 */
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

#include "reshard/family/pattern.h"
#include "reshard/layout/distributed.h"
#include "reshard/model/tiles.h"

typedef struct {
    const char *name;
    const Logical *tensor;
    Object *object;
    bool is_joined; /* to another, which stands for both */
} Item;

typedef struct {
    Distributed *saved;
    Arena *scratch;
    const Family *family; /* whose names are used; the checkpoint's can be told only from them */
    VECTOR(Item) items;
    Object *common;       /* what was not sharded */
    Object *rng_states;   /* a DICT of the first stage's, by tensor-parallel rank */
    Object *other_states; /* a DICT of the first rank's */
    Map by_name;          /* the items, once all are read */
} Reading;

/* ---- Unstacking ---- */

/* Gives the name a number at one level: its own, or else `index`. Returns whether that used the index. */
static bool number_name(Arena *arena, const char **name, const Renaming *stack, int64_t index)
{
    Match match;
    if (!pattern_match(stack->from.items[0], *name, &match))
        return false;
    Capture *rest = &match.captures[match.count - 1];
    bool is_stacked = !isdigit((unsigned char)*rest->text);
    if (is_stacked) {
        rest->text = arena_printf(arena, "%" PRId64 ".%s", index, rest->text);
        rest->size = strlen(rest->text);
    }
    *name = pattern_fill(arena, stack->to, &match);
    return is_stacked;
}

/* A job saves at least one chunk for each item, so `chunks` bounds what a name can unfold into. */
static void unstack(Reading *reading, const char *name, const Logical *tensor, size_t level, size_t chunks)
{
    const Renamings *stacks = &reading->family->torch_dist.stacks;
    if (level == stacks->count) {
        PUSH(reading->scratch, reading->items, (Item){name, .tensor = tensor});
        return;
    }
    const char *numbered = name;
    if (!number_name(reading->scratch, &numbered, &stacks->items[level], 0)) {
        unstack(reading, numbered, tensor, level + 1, chunks);
        return;
    }
    int64_t count = tensor->shape.size[0];
    if (!tensor->shape.axes || !count || (uint64_t)count > chunks)
        refuse("%s in %s has the name of a stack of layers or experts, but its shape %s is not saved as one; "
               "load it in Megatron and save it with --ckpt-format torch",
               name, *reading->saved->name, shape_text(reading->scratch, &tensor->shape));
    for (int64_t index = 0; index < count; index++) {
        numbered = name;
        number_name(reading->scratch, &numbered, &stacks->items[level], index);
        unstack(reading, numbered, logical_item(reading->saved->arena, tensor, index), level + 1,
                chunks / (size_t)count);
    }
}

/* ---- Objects ---- */

/* Splits "KEY/shard_1.0_2.4" into the key and the place [1, 0]. */
static const char *parse_shard_name(const Reading *reading, const char *name, Shape *place)
{
    const char *slash = strrchr(name, '/');
    if (!slash || !pattern_match("/shard_{first}*_{size}*", slash, NULL))
        refuse("%s in %s is not named as Megatron names an object; restore that file", name,
               *reading->saved->name);
    *place = (Shape){0};
    char *end = strchr(slash, '_');
    do
        place->size[place->axes++] = strtoll(end + 1, &end, 10);
    while (*end == '.' && place->axes < MAX_AXES);
    return arena_copy(reading->scratch, name, (size_t)(slash - name));
}

/* Each is saved as a list of one. */
static Object *load_object(const Reading *reading, const DcpEntry *entry)
{
    Object *list = distributed_object(reading->saved, entry);
    if (!object_is_sequence(list) || list->items.count != 1)
        refuse("%s in %s is not saved as Megatron saves an object; restore that file", entry->name,
               *reading->saved->name);
    return list->items.items[0];
}

static bool is_origin(const Shape *place, int64_t free_axis)
{
    for (int64_t axis = 0; axis < place->axes; axis++)
        if (place->size[axis] && axis != free_axis)
            return false;
    return true;
}

static void read_object(Reading *reading, const DcpEntry *entry)
{
    enum { RNG_RANK_AXIS = 1 };
    Arena *arena = reading->saved->arena;
    Shape place;
    const char *key = parse_shard_name(reading, entry->name, &place);
    if (strchr(key, '.')) {
        size_t axis = 0;
        FOR_EACH(stack, reading->family->torch_dist.stacks)
            axis += number_name(reading->scratch, &key, stack, place.size[axis]);
        PUSH(reading->scratch, reading->items, (Item){key, .object = load_object(reading, entry)});
    } else if (!strcmp(key, "common_state")) {
        reading->common = load_object(reading, entry);
    } else if (!strcmp(key, "rng_state")) {
        if (is_origin(&place, RNG_RANK_AXIS))
            object_put(arena, reading->rng_states, object_int(arena, place.size[RNG_RANK_AXIS]),
                       load_object(reading, entry));
    } else if (is_origin(&place, -1) && strcmp(key, "rerun_state_machine_state") != 0) {
        object_set(arena, reading->other_states, key, load_object(reading, entry));
    }
}

/* ---- The model ---- */

static Item *find_item(const Reading *reading, const char *pattern, const Match *match)
{
    return map_get(&reading->by_name, pattern_fill(reading->scratch, pattern, match));
}

/* Appends the rows of the other tensors that `from` names. Returns false unless they are all there. */
static bool join_items(const Reading *reading, Item *item, const Strings *from, const Match *match)
{
    VECTOR(const Logical *) parts = {0};
    for (size_t i = 0; i < from->count; i++) {
        const Item *part = i ? find_item(reading, from->items[i], match) : item;
        if (!part || !part->tensor)
            return false;
        PUSH(reading->scratch, parts, part->tensor);
    }
    for (size_t i = 1; i < from->count; i++)
        find_item(reading, from->items[i], match)->is_joined = true;
    item->tensor = logical_join(reading->saved->arena, parts.items, parts.count, 0);
    return true;
}

static void rename_item(const Reading *reading, Item *item)
{
    Match match;
    FOR_EACH(renaming, reading->family->torch_dist.model) {
        if (pattern_match(renaming->from.items[0], item->name, &match) &&
            !(renaming->without && find_item(reading, renaming->without, &match)) &&
            (renaming->from.count == 1 || join_items(reading, item, &renaming->from, &match))) {
            item->name = pattern_fill(reading->scratch, renaming->to, &match);
            return;
        }
    }
}

static int part_of_model(const Family *family, const char *name)
{
    return pattern_match_any(&family->first_stage, name, NULL) ? 0
           : pattern_match_any(&family->layers, name, NULL)    ? 1
                                                               : 2;
}

static int compare_items(const void *a, const void *b, void *family)
{
    const char *first = ((const Item *)a)->name;
    const char *second = ((const Item *)b)->name;
    int parts = part_of_model(family, first) - part_of_model(family, second);
    return parts ? parts : strverscmp(first, second);
}

static void add_blank(const Reading *reading, const Renaming *blank, const char *beside)
{
    Distributed *saved = reading->saved;
    Match match;
    if (!pattern_match(blank->from.items[0], beside, &match))
        return;
    const char *name = pattern_fill(reading->scratch, blank->to, &match);
    if (!map_get(&saved->checkpoint->model.by_name, name))
        distributed_add(saved, name, NULL, object_none(saved->arena));
}

static void add_items(Reading *reading)
{
    if (!reading->items.count)
        refuse("%s lists no weights; give the folder of a model's checkpoint", *reading->saved->name);
    qsort_r(reading->items.items, reading->items.count, sizeof(Item), compare_items, (void *)reading->family);
    FOR_EACH(item, reading->items)
        map_set(reading->scratch, &reading->by_name, item->name, item);
    FOR_EACH(item, reading->items)
        rename_item(reading, item);
    FOR_EACH(item, reading->items)
        if (!item->is_joined)
            distributed_add(reading->saved, item->name, item->tensor, item->object);
    FOR_EACH(blank, reading->family->torch_dist.blanks)
        FOR_EACH(item, reading->items)
            add_blank(reading, blank, item->name);
}

/* ---- The documents ---- */

static void replace_arg(Arena *arena, Object *document, const char *key, Object *value)
{
    if (object_get(object_get(document, "args"), key))
        object_set(arena, object_get(document, "args"), key, value);
}

static Object *make_document(Reading *reading)
{
    Arena *arena = reading->saved->arena;
    Folder *folder = reading->saved->checkpoint->folder;
    Object *document = reading->common;
    if (!document)
        document = folder_open_shards(folder, (const char *[]){"common.pt"}, 1)->shards[0].document.root;
    if (!object_is_mapping(document))
        refuse("%scommon.pt holds no dict; restore that file", folder->label);
    FOR_EACH(member, reading->other_states->members)
        object_put(arena, document, member->key, member->value);
    /* The first describes the distributed files. The second is incomplete without each rank's part. */
    object_remove(arena, document, "content_metadata");
    object_remove(arena, document, "rerun_state_machine");
    object_set(arena, document, "model", object_ordered_dict(arena));
    replace_arg(arena, document, "ckpt_format", object_string(arena, "torch"));
    replace_arg(arena, document, "use_dist_ckpt", object_bool(arena, false));
    return document;
}

/* The ranks differ only in their random state. */
static Objects make_documents(Reading *reading)
{
    Arena *arena = reading->saved->arena;
    Object *shared = make_document(reading);
    Objects documents = {0};
    for (int rank = 0; rank < MAX_RANKS && object_at(reading->rng_states, rank); rank++) {
        Object *own = object_container(arena, OBJECT_DICT);
        FOR_EACH(member, shared->members)
            object_put(arena, own, member->key, member->value);
        object_set(arena, own, "rng_state", object_at(reading->rng_states, rank));
        PUSH(arena, documents, own);
    }
    if (!documents.count)
        PUSH(arena, documents, shared);
    return documents;
}

/* The state is saved under the parameters' names, but the torch format wants it by their positions in the
 * optimizer's groups, and those are not saved. */
static void note_optimizer(Checkpoint *checkpoint)
{
    checkpoint->optimizer = "torch_dist";
    if (checkpoint->folder->with_optimizer)
        refuse("%s has optimizer state, and torch_dist does not record the order in which a rank's own file "
               "would list it; give optimizer=drop",
               checkpoint->folder->label);
}

/* It has that layout's name, so that the same families are considered. */
static const Layout torch_dist_layout = {.name = "megatron", .place = distributed_place_megatron};

static const Family *naming_family(const Checkpoint *checkpoint)
{
    FOR_EACH(family, checkpoint->folder->site->catalog->families)
        if (checkpoint_may_be(checkpoint, *family) && (*family)->torch_dist.stacks.count)
            return *family;
    refuse("%s is in Megatron's torch_dist format, whose names the family given does not know; leave out "
           "family=, or have yours extend megatron or map-torch-dist",
           checkpoint->folder->label);
}

void distributed_read_megatron(Distributed *saved)
{
    saved->checkpoint->layout = &torch_dist_layout;
    Reading reading = {.saved = saved,
                       .scratch = saved->scratch,
                       .family = naming_family(saved->checkpoint),
                       .rng_states = object_container(saved->arena, OBJECT_DICT),
                       .other_states = object_container(saved->arena, OBJECT_DICT)};
    FOR_EACH(entry, saved->entries) {
        if (pattern_match("optimizer.*", entry->name, NULL) ||
            pattern_match("chained_{n}.*", entry->name, NULL))
            note_optimizer(saved->checkpoint);
        else if (entry->dtype)
            unstack(&reading, entry->name, distributed_tensor(saved, entry), 0, entry->chunks.count);
        else
            read_object(&reading, entry);
    }
    add_items(&reading);
    Objects documents = make_documents(&reading);
    if (!object_is_none(object_get(documents.items[0], "optimizer")))
        note_optimizer(saved->checkpoint);
    object_set(saved->arena, saved->checkpoint->given, "is_torch_dist", object_bool(saved->arena, true));
    distributed_lift(saved, documents.items, (int)documents.count);
}

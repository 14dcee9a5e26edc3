/* Reading Megatron's torch_dist format as the model that a job with one rank would hold.
 *
 *     decoder.layers.mlp.linear_fc1.weight                    [layers, rows, columns]
 *     decoder.layers.mlp.experts.experts.linear_fc1.weight    [layers, experts, rows, columns]
 *     decoder.layers.mlp.linear_fc1._extra_state/shard_3_12   an object: layer 3 of 12
 *
 * A name that already has its layer's or expert's number has no axis for it.
 */
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

#include "reshard/family/pattern.h"
#include "reshard/layout/distributed.h"
#include "reshard/model/tiles.h"

/* Each is followed by a number in a state dict. Outermost first. */
static const struct {
    const char *stored;
    const char *numbered;
} stacks[] = {
    {".layers.", ".layers."},
    {".experts.experts.", ".experts.local_experts."},
};

typedef struct {
    const char *name;
    const Logical *tensor;
    Object *object;
} Item;

typedef struct {
    Distributed *saved;
    Arena *scratch;
    VECTOR(Item) items;
    Object *common;       /* what was not sharded */
    Object *rng_states;   /* a DICT of the first stage's, by tensor-parallel rank */
    Object *other_states; /* a DICT of the first rank's */
    Map tensors;          /* entries, by name */
} Reading;

/* ---- Unstacking ---- */

/* Gives the name a number at one level: its own, or else `index`. Returns whether that used the index. */
static bool number_name(Arena *arena, const char **name, size_t level, int64_t index)
{
    const char *at = strstr(*name, stacks[level].stored);
    if (!at)
        return false;
    const char *rest = at + strlen(stacks[level].stored);
    bool is_stacked = !isdigit((unsigned char)*rest);
    *name = arena_printf(arena, "%.*s%s%s%s", (int)(at - *name), *name, stacks[level].numbered,
                         is_stacked ? arena_printf(arena, "%" PRId64 ".", index) : "", rest);
    return is_stacked;
}

/* A job saves at least one chunk for each item, so `chunks` bounds what a name can unfold into. */
static void unstack(Reading *reading, const char *name, const Logical *tensor, size_t level, size_t chunks)
{
    if (level == COUNT_OF(stacks)) {
        PUSH(reading->scratch, reading->items, (Item){name, tensor, NULL});
        return;
    }
    const char *numbered = name;
    if (!number_name(reading->scratch, &numbered, level, 0)) {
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
        number_name(reading->scratch, &numbered, level, index);
        unstack(reading, numbered, logical_item(reading->saved->arena, tensor, index), level + 1,
                chunks / (size_t)count);
    }
}

/* With `singleton_local_shards`, the halves of a gated layer are NAME_w and NAME_v. Returns the other half.
 */
static const DcpEntry *other_half(const Reading *reading, const char *name)
{
    if (!pattern_match("*.linear_fc1.(weight|bias)_(w|v)", name, NULL))
        return NULL;
    char *other = arena_strdup(reading->scratch, name);
    char *last = other + strlen(other) - 1;
    *last = *last == 'w' ? 'v' : 'w';
    return map_get(&reading->tensors, other);
}

static void read_tensor(Reading *reading, const DcpEntry *entry)
{
    const char *name = entry->name;
    const DcpEntry *other = other_half(reading, name);
    if (other && pattern_match("*_v", name, NULL))
        return;
    const Logical *tensor = distributed_tensor(reading->saved, entry);
    if (other) {
        const Logical *halves[] = {tensor, distributed_tensor(reading->saved, other)};
        int64_t rows = tensor->shape.axes - (pattern_match("*.weight_w", name, NULL) ? 2 : 1);
        tensor = logical_join(reading->saved->arena, halves, COUNT_OF(halves), rows);
        name = arena_copy(reading->scratch, name, strlen(name) - strlen("_w"));
    }
    unstack(reading, name, tensor, 0, entry->chunks.count);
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
        for (size_t level = 0, axis = 0; level < COUNT_OF(stacks); level++)
            axis += number_name(reading->scratch, &key, level, place.size[axis]);
        PUSH(reading->scratch, reading->items, (Item){key, NULL, load_object(reading, entry)});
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

static int part_of_model(const char *name)
{
    static const char *const parts[] = {"embedding.*", "decoder.layers.*", "decoder.*"};
    size_t part = 0;
    while (part < COUNT_OF(parts) && !pattern_match(parts[part], name, NULL))
        part++;
    return (int)part;
}

static int compare_items(const void *a, const void *b)
{
    const char *first = ((const Item *)a)->name;
    const char *second = ((const Item *)b)->name;
    int parts = part_of_model(first) - part_of_model(second);
    return parts ? parts : strverscmp(first, second);
}

/* Local layers file a norm under the linear layer after it, even where experts stand in that one's place. */
static const char *settle_norm(Arena *arena, const Map *names, const char *name)
{
    const char *unfused = distributed_unfused_name(arena, name);
    if (!unfused)
        return name;
    const char *linear = arena_printf(arena, "%.*s.weight", (int)(strrchr(name, '.') - name), name);
    return map_get(names, linear) ? name : unfused;
}

static void add_items(Reading *reading)
{
    Map names = {0};
    FOR_EACH(item, reading->items)
        map_set(reading->scratch, &names, item->name, item);
    if (!reading->items.count)
        refuse("%s lists no weights; give the folder of a model's checkpoint", *reading->saved->name);
    qsort(reading->items.items, reading->items.count, sizeof(Item), compare_items);
    FOR_EACH(item, reading->items)
        distributed_add(reading->saved, settle_norm(reading->scratch, &names, item->name), item->tensor,
                        item->object);
    /* GPTModel has this entry, and leaves it out of a distributed checkpoint. */
    if (map_get(&names, "embedding.word_embeddings.weight") && !map_get(&names, "output_layer._extra_state"))
        distributed_add(reading->saved, "output_layer._extra_state", NULL,
                        object_none(reading->saved->arena));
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

void distributed_read_megatron(Distributed *saved)
{
    Reading reading = {.saved = saved,
                       .scratch = saved->scratch,
                       .rng_states = object_container(saved->arena, OBJECT_DICT),
                       .other_states = object_container(saved->arena, OBJECT_DICT)};
    FOR_EACH(entry, saved->entries)
        if (entry->dtype)
            map_set(saved->scratch, &reading.tensors, entry->name, entry);
    FOR_EACH(entry, saved->entries) {
        if (pattern_match("optimizer.*", entry->name, NULL) ||
            pattern_match("chained_{n}.*", entry->name, NULL))
            note_optimizer(saved->checkpoint);
        else if (entry->dtype)
            read_tensor(&reading, entry);
        else
            read_object(&reading, entry);
    }
    add_items(&reading);
    Objects documents = make_documents(&reading);
    if (!object_is_none(object_get(documents.items[0], "optimizer")))
        note_optimizer(saved->checkpoint);
    saved->checkpoint->layout = &torch_dist_layout;
    object_set(saved->arena, saved->checkpoint->given, "dialects_share_names",
               object_bool(saved->arena, true));
    distributed_lift(saved, documents.items, (int)documents.count);
}

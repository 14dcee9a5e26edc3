#include "reshard/scan/checkpoint.h"

#include "reshard/family/pattern.h"
#include "reshard/model/extras.h"
#include "reshard/model/quantized.h"
#include "reshard/scan/yaml_folder.h"

Checkpoint *checkpoint_add(Folder *folder, const Layout *layout, void *state)
{
    Checkpoint *checkpoint = NEW(folder->arena, Checkpoint);
    *checkpoint = (Checkpoint){.folder = folder,
                               .layout = layout,
                               .state = state,
                               .sizes = {1, 1, 1, 1, 1},
                               .given = object_container(folder->arena, OBJECT_DICT)};
    PUSH(folder->arena, folder->checkpoints, checkpoint);
    return checkpoint;
}

void checkpoint_check_same(const Checkpoint *checkpoint, const ShardSet *like, const ShardSet *set)
{
    Arena *arena = checkpoint->folder->arena;
    FOR_EACH(path, checkpoint->family->same) {
        const Object *first = object_path(like->shards[0].document.root, *path);
        for (int rank = 0; rank < set->ranks; rank++) {
            const Object *other = object_path(set->shards[rank].document.root, *path);
            if (first && other ? !object_equal(first, other) : first != other)
                refuse("%s is %s in %s but %s in %s; these shards do not belong together, so restore the "
                       "right file",
                       *path, first ? value_text(arena, first) : "absent", like->names[0],
                       other ? value_text(arena, other) : "absent", set->names[rank]);
        }
    }
}

ShardSet *checkpoint_open(Checkpoint *checkpoint, const char *const *paths, int ranks)
{
    ShardSet *set = folder_open_shards(checkpoint->folder, paths, ranks);
    PUSH(checkpoint->folder->arena, checkpoint->sets, set);
    if (checkpoint->family)
        checkpoint_check_same(checkpoint, set, set);
    return set;
}

const char *grid_text(Arena *arena, const Grid *sizes)
{
    const struct {
        const char *name;
        int size;
    } others[] = {{"pp", sizes->pp}, {"vpp", sizes->vpp}, {"ep", sizes->ep}, {"dp", sizes->dp}};
    Buffer text = {0};
    buffer_printf(arena, &text, "mp=%d", sizes->mp);
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (others[i].size > 1)
            buffer_printf(arena, &text, ",%s=%d", others[i].name, others[i].size);
    return text.items;
}

static void give_sizes(Facts *facts, const char *prefix, const Grid *sizes)
{
    const char *names[] = {"mp", "pp", "vpp", "ep", "dp"};
    const int values[] = {sizes->mp, sizes->pp, sizes->vpp, sizes->ep, sizes->dp};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        facts_give_count(facts, arena_printf(facts->arena, "%s%s", prefix, names[i]), values[i]);
}

Facts checkpoint_facts(Arena *arena, const Checkpoint *checkpoint, const Family *family, const Grid *sizes)
{
    Facts facts = {.arena = arena, .definitions = &family->facts, .evidence = &checkpoint->evidence};
    const SourceOptions *options = &checkpoint->folder->site->options->source;
    give_sizes(&facts, "", sizes);
    give_sizes(&facts, "source_", &checkpoint->sizes);
    FOR_EACH(fact, checkpoint->given->members)
        facts_give(&facts, object_text(fact->key), fact->value);
    facts_give(&facts, "qkv", options->qkv ? object_string(arena, options->qkv) : NULL);
    facts_give_count(&facts, "heads", options->heads);
    facts_give_count(&facts, "kv_heads", options->kv_heads);
    facts_give_count(&facts, "vocab", options->vocab);
    facts_give_count(&facts, "vocab_multiple", options->vocab_multiple);
    return facts;
}

/* ---- Telling the family ---- */

static void collect_evidence(Checkpoint *checkpoint)
{
    Evidence *evidence = &checkpoint->evidence;
    *evidence = (Evidence){.neighbours = &checkpoint->folder->neighbours};
    if (checkpoint->sets.count) {
        evidence->document = checkpoint->sets.items[0]->shards[0].document.root;
        evidence->shard = checkpoint->sets.items[0]->shards[0].file;
    }
    FOR_EACH(param, checkpoint->model.params) {
        const Logical *piece = (*param)->pieces ? (*param)->pieces[0] : NULL;
        if (piece)
            PUSH(checkpoint->folder->arena, evidence->tensors,
                 (Sighting){(*param)->name, piece->dtype, piece->shape});
    }
}

bool checkpoint_may_be(const Checkpoint *checkpoint, const Family *family)
{
    FOR_EACH(nominee, checkpoint->nominees)
        if (*nominee == family)
            return true;
    if (checkpoint->nominees.count ||
        !catalog_considers(checkpoint->folder->site->catalog, family, checkpoint->layout->name))
        return false;
    return !checkpoint->pattern || strings_contain(&family->shards, checkpoint->pattern);
}

static bool is_detected(Checkpoint *checkpoint, const Family *family)
{
    Folder *folder = checkpoint->folder;
    FOR_EACH(path, family->neighbours)
        if (!is_yaml_folder(*path))
            folder_neighbour(folder, *path);
    if (family == folder->site->catalog->chosen)
        return true;
    Facts facts = checkpoint_facts(folder->arena, checkpoint, family, &checkpoint->sizes);
    return value_is_true(facts_evaluate(&facts, family->detect));
}

/* Of the families that recognise the checkpoint, the user's own, or the one that extends all the others. */
static const Family *detect_family(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    const Catalog *catalog = folder->site->catalog;
    VECTOR(const Family *) detected = {0};
    FOR_EACH(family, catalog->families)
        if (checkpoint_may_be(checkpoint, *family) && is_detected(checkpoint, *family))
            PUSH(folder->arena, detected, *family);
    /* Nominees have been picked for a reason, even if the files that would confirm them are not there. */
    if (!detected.count)
        FOR_EACH(nominee, checkpoint->nominees)
            PUSH(folder->arena, detected, *nominee);
    if (!detected.count)
        refuse("%s is of no family that ckptfs can tell; name one with family=, or describe it in rules=FILE",
               checkpoint->sets.count ? checkpoint->sets.items[0]->names[0] : folder->label);

    Buffer names = {0};
    FOR_EACH(family, detected) {
        bool wins = true;
        FOR_EACH(other, detected)
            wins &= other == family || strings_contain(&(*family)->lineage, (*other)->name);
        if (wins || *family == catalog->own)
            return *family;
        buffer_printf(folder->arena, &names, " %s", (*family)->name);
    }
    refuse("%s could be of more than one family; choose with family=, from:%s", folder->label, names.items);
}

void checkpoint_identify(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    collect_evidence(checkpoint);
    const Family *family = checkpoint->family = detect_family(checkpoint);
    /* Only now, as any project may have a folder of that name for its own ends. */
    FOR_EACH(path, family->neighbours)
        if (is_yaml_folder(*path))
            yaml_folder_read(folder, *path);
    checkpoint->facts = checkpoint_facts(folder->arena, checkpoint, family, &checkpoint->sizes);
    FOR_EACH(set, checkpoint->sets)
        checkpoint_check_same(checkpoint, *set, *set);
    const char *failure = checks_failure(&family->require, &checkpoint->facts);
    if (failure)
        refuse("%s: %s", folder->label, failure);
    FOR_EACH(name, folder->names)
        name->claimed |= pattern_match_any(&family->hidden, name->name, NULL);
}

void checkpoint_assume(Checkpoint *checkpoint, const Family *family)
{
    collect_evidence(checkpoint);
    checkpoint->family = family;
    checkpoint->facts = checkpoint_facts(checkpoint->folder->arena, checkpoint, family, &checkpoint->sizes);
}

void checkpoint_lift(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const SourceOptions *options = &checkpoint->folder->site->options->source;
    int64_t bits = facts_count(&checkpoint->facts, "row_bits");
    if (bits && bits != 4 && bits != 8)
        refuse("%s: the fact `row_bits` must be 4 or 8; mend that in rules=FILE", checkpoint->folder->label);
    if (bits)
        model_pair_scales(arena, &checkpoint->model, checkpoint->sets.items, checkpoint->sets.count,
                          &checkpoint->family->quant_rows, (int)bits);
    model_lift(arena, &checkpoint->model, checkpoint->family, &checkpoint->facts, options);
    FOR_EACH(set, checkpoint->sets)
        extras_lift(arena, *set, &checkpoint->model, checkpoint->family, options->replicas);
}

#include "reshard/model/checkpoint.h"

#include "reshard/base/pattern.h"
#include "reshard/model/description.h"
#include "reshard/model/extras.h"
#include "reshard/model/quantized.h"
#include "reshard/model/supplied.h"
#include "reshard/model/variant.h"
#include "reshard/store/yaml_folder.h"

Checkpoint *checkpoint_add(Folder *folder, const Reader *reader, void *own)
{
    Checkpoint *checkpoint = NEW(folder->arena, Checkpoint);
    *checkpoint = (Checkpoint){
        folder, reader, .model = model_new(folder->arena, folder->label, &folder->site->options->source)};
    checkpoint->model.templates.own = own;
    checkpoint->model.evidence.neighbours = &folder->neighbours;
    PUSH(folder->arena, folder->checkpoints, checkpoint);
    return checkpoint;
}

void size_include_rank(int *size, int64_t rank, const Folder *folder, const char *name)
{
    if (rank >= MAX_RANKS)
        refuse("%s%s: a checkpoint may have at most %d ranks", folder->label, name, MAX_RANKS);
    if (rank >= *size)
        *size = (int)rank + 1;
}

void model_check_same(Arena *arena, const Model *model, const ShardSet *origin, const ShardSet *set)
{
    FOR_EACH(path, model->family->same) {
        const Object *first = object_path(origin->shards[0].graph.root, *path);
        for (int rank = 0; rank < set->ranks; rank++) {
            const Object *other = object_path(set->shards[rank].graph.root, *path);
            if (first && other ? !object_equal(first, other) : first != other)
                refuse("%s is %s in %s but %s in %s; these shards do not belong together, so restore the "
                       "right file",
                       *path, first ? value_text(arena, first) : "absent", origin->names[0],
                       other ? value_text(arena, other) : "absent", set->names[rank]);
        }
    }
}

ShardSet *checkpoint_open(Checkpoint *checkpoint, const char *const *paths, int ranks)
{
    ShardSet *set = folder_open_shards(checkpoint->folder, paths, ranks);
    PUSH(checkpoint->folder->arena, checkpoint->model.templates.sets, set);
    if (checkpoint->model.family)
        model_check_same(checkpoint->folder->arena, &checkpoint->model, set, set);
    return set;
}

/* ---- Detecting the family ---- */

Families checkpoint_candidates(const Checkpoint *checkpoint)
{
    const Folder *folder = checkpoint->folder;
    if (checkpoint->nominees.count)
        return checkpoint->nominees;
    return catalog_candidates(folder->arena, folder->site->catalog, checkpoint->reader->layout,
                              checkpoint->pattern);
}

/* Whether the `covered` tensors match a family's rules only by chance. */
static bool is_unknown_model(Checkpoint *checkpoint, size_t covered)
{
    const SourceOptions *options = checkpoint->model.options;
    if (covered == checkpoint->model.params.count || options->family || options->rules ||
        options->replicate_unknown)
        return false;
    return description_is_unknown(checkpoint->folder) || 2 * covered < checkpoint->model.params.count;
}

size_t checkpoint_count_covered(Checkpoint *checkpoint, const Family *family)
{
    const Neighbour *config =
        family->framework.has_model_types ? description_config(checkpoint->folder) : NULL;
    return model_count_covered(
        &checkpoint->model,
        family_of_type(family, config ? object_get(config->content, "model_type") : NULL));
}

void checkpoint_nominate(Checkpoint *checkpoint)
{
    Families families =
        catalog_candidates(checkpoint->folder->arena, checkpoint->folder->site->catalog, NULL, NULL);
    size_t best = 0;
    FOR_EACH(family, families) {
        size_t score =
            2 * checkpoint_count_covered(checkpoint, *family) + family_has_layout(*family, "ranks");
        if (score > best)
            checkpoint->nominees.count = 0;
        if (score >= best) {
            best = score;
            PUSH(checkpoint->folder->arena, checkpoint->nominees, *family);
        }
    }
    if (is_unknown_model(checkpoint, best / 2))
        checkpoint_nominate_any(checkpoint);
}

void checkpoint_nominate_any(Checkpoint *checkpoint)
{
    const Catalog *catalog = checkpoint->folder->site->catalog;
    checkpoint->nominees.count = 0;
    PUSH(checkpoint->folder->arena, checkpoint->nominees, catalog->chosen ? catalog->chosen : catalog->any);
}

static bool is_detected(Checkpoint *checkpoint, const Family *family)
{
    Folder *folder = checkpoint->folder;
    FOR_EACH(path, family->neighbours)
        if (!is_yaml_folder(*path))
            folder_neighbour(folder, *path);
    if (family == folder->site->catalog->chosen)
        return true;
    Facts facts = model_facts_for(folder->arena, &checkpoint->model, family, &checkpoint->model.sizes);
    return value_is_true(facts_evaluate(&facts, family->detect));
}

/* Of the families that recognise the checkpoint, the user's own, or the one that extends all the others. */
static const Family *detect_family(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    const Catalog *catalog = folder->site->catalog;
    Families candidates = checkpoint_candidates(checkpoint);
    Families detected = {0};
    FOR_EACH(family, candidates)
        if (is_detected(checkpoint, *family))
            PUSH(folder->arena, detected, *family);
    /* The reader's nominees still count if the files that their "detect" reads are missing. */
    bool is_confirmed = detected.count;
    if (!is_confirmed)
        detected = checkpoint->nominees;
    if (!detected.count)
        refuse("%s matches no known family; name one with family=, or describe it in rules=FILE",
               checkpoint->model.templates.sets.count ? checkpoint->model.templates.sets.items[0]->names[0]
                                                      : folder->label);

    Buffer names = {0};
    FOR_EACH(family, detected) {
        bool wins = true;
        FOR_EACH(other, detected)
            wins &= other == family || strings_contain(&(*family)->lineage, (*other)->name);
        if (wins || (catalog->own && !strcmp((*family)->name, catalog->own->name)))
            return *family;
        buffer_printf(folder->arena, &names, " %s", (*family)->name);
    }
    if (!is_confirmed && description_is_unknown(folder))
        return catalog->any;
    refuse("%s could be of more than one family; choose with family=, from:%s", folder->label, names.items);
}

/* The family that accepts any of DeepSpeed's files has requirements for Megatron's tensors. A model of
 * transformers may share a few of those names and so fail them; it then gets the family for any model. */
static const Family *unless_mistaken(Checkpoint *checkpoint, const Family *family)
{
    Folder *folder = checkpoint->folder;
    const Catalog *catalog = folder->site->catalog;
    Model model = checkpoint->model;
    model.family = family;
    if (catalog->chosen || catalog->own || family_is_hugging_face(family) || !model_has_own_names(&model))
        return family;
    Facts facts = model_facts(folder->arena, &model);
    bool is_mistaken =
        checks_failure(&family->require, &facts) &&
        (model_count_covered(&model, family) < model.params.count || description_config(folder));
    return is_mistaken ? catalog->any_in_ranks : family;
}

void checkpoint_identify(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    Model *model = &checkpoint->model;
    model_collect_evidence(arena, model);
    supplied_offer(checkpoint);
    const Family *detected = unless_mistaken(checkpoint, detect_family(checkpoint));
    model->family = model_variant(arena, model, detected);
    /* YAML is read only after detection, as any project may have an unrelated folder of that name. */
    FOR_EACH(path, model->family->neighbours)
        if (is_yaml_folder(*path))
            yaml_folder_read(folder, *path);
        else
            folder_neighbour(folder, *path);
    supplied_read(checkpoint);
    const Supplied *supplied = model->evidence.supplied;
    const Family *named =
        supplied ? family_of_architecture(detected, supplied->family->architecture.name) : NULL;
    const Family *family = model->family = named ? named : model->family;
    if (folder->needs.description && (family_is_hugging_face(family) || model_has_own_names(model)))
        model->description = description_read(folder);
    checkpoint->facts = model_facts(arena, model);
    FOR_EACH(set, model->templates.sets)
        model_check_same(arena, model, *set, *set);
    const char *failure = checks_failure(&family->require, &checkpoint->facts);
    if (failure)
        refuse("%s: %s", folder->label, failure);
    FOR_EACH(name, folder->names)
        name->claimed |= pattern_match_any(&family->hidden, name->name, NULL);
}

void checkpoint_join(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    Model *model = &checkpoint->model;
    int64_t bits = facts_count(&checkpoint->facts, "row_bits");
    if (bits && bits != 4 && bits != 8)
        refuse("%s: the fact `row_bits` must be 4 or 8; fix that in rules=FILE", checkpoint->folder->label);
    if (bits)
        model_pair_scales(arena, model, bits == 4 ? &row4_codec : &row8_codec);
    model_join(arena, model, &checkpoint->facts);
    FOR_EACH(set, model->templates.sets)
        extras_join(arena, *set, model, model->family, model->options->replicas);
}

void checkpoint_refuse_adapter(const Checkpoint *checkpoint, const char *label)
{
    if (checkpoint->reader->adapter)
        refuse("%s holds %s, which is no whole model; give lora=merge", label, checkpoint->reader->adapter);
}

const char *refusal_of(Arena *arena, void (*work)(void *), void *argument)
{
    Error error;
    return attempt_nested(work, argument, &error) ? NULL : arena_strdup(arena, error.message);
}

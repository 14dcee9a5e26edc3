#include "reshard/model/supplied.h"

#include <errno.h>

#include "reshard/model/description.h"
#include "reshard/store/neighbour.h"

static const char CONFIG[] = "config.json";

static const char *option_of(const Folder *folder)
{
    return folder->site->options->source.config;
}

/* ---- The files ---- */

static bool names_a_folder(const Folder *folder)
{
    Resolved resolved;
    if (!site_resolve(folder->arena, folder->site, folder->path, option_of(folder), &resolved))
        refuse("cannot read config=%s: %s; give the model's config.json, or its folder", option_of(folder),
               strerror(errno));
    return S_ISDIR(resolved.stat.st_mode);
}

const char *supplied_path(Folder *folder)
{
    const char *option = option_of(folder);
    const char *path = names_a_folder(folder) ? path_join(folder->arena, option, CONFIG) : option;
    Neighbour *config = neighbour_open(folder, path, NEIGHBOUR_JSON);
    if (config->problem)
        refuse("config=: %s", config->problem);
    if (!object_is_mapping(config->content))
        refuse("config=%s is no config.json, nor a folder that holds one; give the model's own", option);
    config->is_replaced = true;
    return path;
}

static Neighbour *open_config(Folder *folder)
{
    return map_get(&folder->neighbours, supplied_path(folder));
}

static void open_tokenizer(Folder *folder, Supplied *supplied)
{
    FOR_EACH(name, supplied->family->target.tokenizer) {
        const char *path = path_join(folder->arena, option_of(folder), *name);
        const Neighbour *file = neighbour_open(folder, path, NEIGHBOUR_BYTES);
        if (file->problem)
            refuse("config=: %s", file->problem);
        if (file->source)
            PUSH(folder->arena, supplied->tokenizer, path);
    }
}

void supplied_stand_in(Folder *folder)
{
    if (option_of(folder))
        map_set(folder->arena, &folder->neighbours, CONFIG, open_config(folder));
}

void supplied_offer(Checkpoint *checkpoint)
{
    Families candidates = checkpoint_candidates(checkpoint);
    FOR_EACH(family, candidates)
        if (family_is_hugging_face(*family))
            supplied_stand_in(checkpoint->folder);
}

/* ---- What they say ---- */

Facts supplied_facts(Arena *arena, const Supplied *supplied)
{
    return (Facts){.arena = arena, .definitions = &supplied->family->facts, .evidence = &supplied->evidence};
}

/* A source with names of its own keeps them under as=hf, so then any model will do. */
static const Family *detect_family(const Checkpoint *checkpoint, const Supplied *supplied,
                                   const Neighbour *config)
{
    const Folder *folder = checkpoint->folder;
    const Family *family = catalog_for_config(folder->arena, folder->site->catalog, &supplied->evidence);
    if (!family && !model_has_own_names(&checkpoint->model))
        refuse(
            "%s has the model_type %s, which ckptfs does not know; leave it out, and give heads=, kv_heads= "
            "and vocab= as options and other values under \"facts\" in rules=FILE",
            supplied->label, value_text(folder->arena, object_get(config->content, "model_type")));
    return family ? family : folder->site->catalog->any;
}

static Supplied *read_config(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    Neighbour *config = open_config(folder);
    Supplied *supplied = NEW(arena, Supplied);
    *supplied = (Supplied){.label = arena_printf(arena, "config=%s", option_of(folder)),
                           .family = checkpoint->model.family,
                           .evidence = {.neighbours = config_alone(arena, config)},
                           .settings = object_container(arena, OBJECT_DICT),
                           .stands_in = family_is_hugging_face(checkpoint->model.family)};
    if (!supplied->stands_in)
        supplied->family = detect_family(checkpoint, supplied, config);
    if (names_a_folder(folder))
        open_tokenizer(folder, supplied);

    Facts facts = supplied_facts(arena, supplied);
    FOR_EACH(setting, supplied->family->architecture.settings)
        if (facts_get(&facts, setting->name))
            object_set(arena, supplied->settings, setting->name, facts_get(&facts, setting->name));
    return supplied;
}

void supplied_compare(const Model *source, Facts *own, const char *setting, Doubts *doubts)
{
    Arena *arena = own->arena;
    const Supplied *supplied = source->evidence.supplied;
    Object *recorded = facts_get(own, setting);
    Object *given = object_get(supplied->settings, setting);
    if (!recorded || !given || facts_assumption(own, setting) || object_equal(recorded, given))
        return;
    /* A config.json often counts padding as vocabulary, and no trained row is lost by that. */
    if (!strcmp(setting, "vocab") && value_is_true(expr_apply(arena, EXPR_LESS, recorded, given)))
        return;
    doubts_add(arena, doubts,
               "%s has %s=%s, but %s has %s; give the config.json of this model, or settle the value "
               "under \"facts\" in rules=FILE",
               source->label, setting, value_text(arena, recorded), supplied->label,
               value_text(arena, given));
}

static bool settings_differ(const Architecture *architecture, Facts *a, Facts *b)
{
    FOR_EACH(setting, architecture->settings)
        if (value_is_true(
                expr_apply(a->arena, EXPR_UNEQUAL, facts_get(a, setting->name), facts_get(b, setting->name))))
            return true;
    return false;
}

void supplied_read(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    if (!option_of(folder))
        return;
    Supplied *supplied = read_config(checkpoint);
    checkpoint->model.evidence.supplied = supplied;

    Facts own = model_facts(arena, &checkpoint->model);
    if (!model_option(arena, &checkpoint->model, KEY_HEADS))
        supplied_compare(&checkpoint->model, &own, "heads", &folder->doubts);
    /* Rules take kv_heads to be heads where nothing records it, and shapes check it. */
    for (OptionKey key = KEY_HEADS; key <= KEY_VOCAB; key++) {
        Object *count = object_get(supplied->settings, key_names[key]);
        if (count && (key == KEY_KV_HEADS || !facts_get(&own, key_names[key])))
            object_set(arena, checkpoint->model.given, key_names[key], count);
    }
    object_set(arena, checkpoint->model.given, "supplied", supplied->settings);

    Facts facts = model_facts(arena, &checkpoint->model);
    supplied->is_needed =
        supplied->stands_in || settings_differ(&supplied->family->architecture, &own, &facts);
}

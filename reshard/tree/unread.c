#include "reshard/tree/unread.h"

#include <errno.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/layout.h"
#include "reshard/plan/target_files.h"
#include "reshard/store/names.h"
#include "reshard/tree/tree.h"

enum { FILES_PARSED = 8, FOLDERS_LISTED = 32, NUMBERED_LISTED = 4, DEEPEST_WEIGHTS = 4 };

/* Whole tensors are right for one rank, and at any data-parallel size. NULL if the view asks no more. */
static const char *changing_option(const View *view)
{
    return *view->as              ? "as"
           : view->quant          ? "quant"
           : view->master_weights ? "weights"
           : view->dtype          ? "dtype"
           : view->mp > 1         ? "mp"
           : view->pp > 1         ? "pp"
           : view->ep > 1         ? "ep"
                                  : NULL;
}

/* A file or folder that cannot be read holds no model here. A job that reads it gets the error. */
static void try_quietly(void (*work)(void *), void *argument)
{
    Error error;
    attempt_nested(work, argument, &error);
}

/* ---- One folder ---- */

static bool holds_matrix(const Object *object, int depth)
{
    const Tensor *tensor = object_as_tensor(object);
    if (tensor)
        return tensor->dtype->floating && tensor->shape->axes > 1;
    if (!object_is_mapping(object) || depth == 0)
        return false;
    FOR_EACH(member, object->members)
        if (holds_matrix(member->value, depth - 1))
            return true;
    return false;
}

typedef struct {
    Arena *scratch;
    const char *path;
    bool holds_weights;
} Probe;

static void probe_torch_file(void *argument)
{
    Probe *probe = argument;
    const Recipe *file = recipe_source(probe->scratch, source_open(probe->scratch, probe->path, probe->path));
    probe->holds_weights = holds_matrix(torch_read(probe->scratch, file, probe->path).root, DEEPEST_WEIGHTS);
}

static const char *find_weights(Arena *scratch, const Folder *folder, const Plan *plan)
{
    Outdated outdated = plan ? plan_outdated(scratch, plan) : (Outdated){0};
    int parsed = 0;
    FOR_EACH(name, folder->names) {
        if (name->claimed || name->kind != NAME_FILE || name->name[0] == '.' ||
            pattern_match("*optim(izer|_|-|.)*", name->name, NULL) ||
            outdated_includes(&outdated, name->name))
            continue;
        Probe probe = {scratch, path_join(scratch, folder->path, name->name),
                       pattern_match("*.(safetensors|gguf)", name->name, NULL)};
        if (pattern_match("*.(pt|pth|bin|ckpt)", name->name, NULL) &&
            !pattern_match("*(rng_state|random_state|train_state|training_args|scheduler)*", name->name,
                           NULL) &&
            parsed++ < FILES_PARSED)
            try_quietly(probe_torch_file, &probe);
        if (probe.holds_weights)
            return name->name;
    }
    return NULL;
}

void unread_doubt(Arena *arena, const Folder *folder, const View *view, const Plan *plan, Doubts *doubts)
{
    const char *option = changing_option(view);
    if (!option)
        return;
    Arena *scratch = arena_child(arena);
    const char *name = find_weights(scratch, folder, plan);
    if (name)
        doubts_add(arena, doubts,
                   "%s= is not applied to %s%s: it is no part of a checkpoint that ckptfs knows, so the view "
                   "shows it unchanged; describe it in rules=FILE, or move it out of the source",
                   option, folder->label, name);
    arena_clear(scratch);
}

/* ---- Around the newest tag ---- */

typedef struct {
    Arena *arena;
    Arena *scratch;
    const Folder *tag;
    const Plan *newest;
    Doubts *doubts;
    Strings queue;    /* folders, from the root */
    Strings numbered; /* those named like the newest tag */
    const char *current;
} Search;

/* "global_step100" and "global_step200" are tags of one run. */
static bool is_like_tag(const char *path, const char *tag)
{
    size_t stem = strcspn(tag, "0123456789");
    return tag[stem] && strcspn(path, "0123456789") == stem && !strncmp(path, tag, stem) &&
           !path_within(tag, path);
}

/* Without a tracker, names like "model1" and "model2" may as well be two models. They wait, so that a long
 * run's tags do not crowd out the other folders. */
static void queue_subfolders(Search *search, const Folder *folder)
{
    const char *tag = search->tag->relative;
    bool is_tracked = false;
    FOR_EACH(name, folder->names)
        is_tracked |= is_tracker_name(name->name);
    FOR_EACH(name, folder->names) {
        if (name->kind != NAME_FOLDER || name->claimed || name->name[0] == '.')
            continue;
        const char *path = path_join(search->scratch, folder->relative, name->name);
        if (!strcmp(path, tag))
            continue;
        if (!is_like_tag(path, tag))
            PUSH(search->scratch, search->queue, path);
        else if (!is_tracked && search->numbered.count < NUMBERED_LISTED)
            PUSH(search->scratch, search->numbered, path);
    }
}

static void search_folder(void *argument)
{
    Search *search = argument;
    const Plan *newest = search->newest;
    const Site *site = search->tag->site;
    const char *relative = search->current;
    Resolved resolved;
    if (!site_resolve(search->scratch, site, site->root, relative, &resolved))
        return;
    Folder *folder = folder_list(search->scratch, site, resolved.path, relative);

    tree_set_needs(folder, &newest->view);
    layouts_find(folder);
    /* A checkpoint's files are all claimed only once it is read, and then it raises its own doubts. */
    if (folder->checkpoints.count)
        return;
    /* The root shows the newest tag in place of its own weights, and so does that tag's folder of tags. */
    bool shows_newest = !*relative || (folder_name(folder, tracker_names[TRACKER_LATEST]) &&
                                       path_within(relative, search->tag->relative));
    unread_doubt(search->arena, folder, &newest->view, shows_newest ? newest : NULL, search->doubts);
    queue_subfolders(search, folder);
}

/* The list may grow meanwhile. */
static void search_folders(Search *search, const Strings *folders)
{
    for (size_t i = 0; i < folders->count && i < FOLDERS_LISTED; i++) {
        search->current = folders->items[i];
        try_quietly(search_folder, search);
    }
}

void unread_doubt_around(Arena *arena, const Folder *tag, const Plan *newest, Doubts *doubts)
{
    if (!changing_option(&newest->view))
        return;
    Search search = {
        .arena = arena, .scratch = arena_child(arena), .tag = tag, .newest = newest, .doubts = doubts};
    if (*tag->relative)
        PUSH(search.scratch, search.queue, "");
    queue_subfolders(&search, tag);
    search_folders(&search, &search.queue);
    search_folders(&search, &search.numbered);
    arena_clear(search.scratch);
}

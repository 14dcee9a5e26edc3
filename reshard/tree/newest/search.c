/* Which checkpoint is a folder's newest. */
#include <ctype.h>
#include <errno.h>
#include <unistd.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/layout.h"
#include "reshard/tree/newest/steps.h"
#include "reshard/tree/tree.h"

enum { SEARCH_DEPTH = 3 };

static bool is_closed(const char *folder)
{
    return access(folder, R_OK | X_OK) && errno == EACCES;
}

/* Whether or not any rules know it. */
static bool is_model(const Folder *folder)
{
    bool is_configured = false;
    FOR_EACH(name, folder->names)
        is_configured |= pattern_match("(config|adapter_config|params).json", name->name, NULL);
    FOR_EACH(name, folder->names) {
        if (name->kind == NAME_FOLDER || name->name[0] == '.')
            continue;
        if (loader_of_name(name->name) == LOADER_TRANSFORMERS ||
            (is_configured && (pattern_match("*.(safetensors|gguf)", name->name, NULL) ||
                               pattern_match("*model.(bin|pt|pth|ckpt|h5|msgpack|onnx)", name->name, NULL))))
            return true;
    }
    return false;
}

/* NULL if it cannot be listed. */
static Folder *list_below(Arena *arena, const Folder *folder, const char *path)
{
    Resolved below;
    if (!site_resolve(arena, folder->site, folder->path, path, &below) || !S_ISDIR(below.stat.st_mode) ||
        is_closed(below.path))
        return NULL;
    return folder_list(arena, folder->site, below.path, path_join(arena, folder->relative, path));
}

static Folder *list_subfolder(Arena *arena, const Folder *folder, const Name *name)
{
    return name->kind == NAME_FOLDER && name->name[0] != '.' ? list_below(arena, folder, name->name) : NULL;
}

/* ---- Steps of verl, which have a subfolder for each model, such as actor/ and critic/ ---- */

/* Numbered subfolders are tags, and so saves of one model. */
static Strings models_of_step(Arena *arena, const Folder *folder, const char *step)
{
    Strings models = {0};
    const Folder *listed = list_below(arena, folder, step);
    if (!listed || layouts_has_fallback(listed))
        return models;
    FOR_EACH(name, listed->names) {
        bool is_numbered = isdigit((unsigned char)name->name[strlen(name->name) - 1]);
        const Folder *model = is_numbered ? NULL : list_subfolder(arena, listed, name);
        if (model && layouts_has_fallback(model))
            PUSH(arena, models, path_join(arena, step, name->name));
    }
    return models;
}

void step_require_one_model(Arena *arena, const Folder *folder, const char *newest)
{
    Strings models = *newest ? models_of_step(arena, folder, path_parent(arena, newest)) : (Strings){0};
    if (models.count < 2 || !strings_contain(&models, newest))
        return;
    Buffer names = {0};
    FOR_EACH(model, models)
        buffer_printf(arena, &names, " %s/", *model);
    refuse("%s holds several models; give one of these folders in it as the source:%s", folder->label,
           names.items);
}

static const char *into_step(Arena *arena, const Folder *folder, const char *tag)
{
    if (!pattern_match("global_step_{step}", tag, NULL))
        return tag;
    Strings models = models_of_step(arena, folder, tag);
    return models.count ? models.items[0] : tag;
}

/* ---- The search ---- */

typedef struct {
    Needs needs;
    bool inside_models;
    bool fallbacks; /* whether fallback layouts count whatever the needs, outside other models */
} Quest;

/* Whole weights beside a fallback's files are a copy, which counts only if the mount asks for a cut of it. */
static bool skips_copies(const Folder *folder)
{
    const View *view = &folder->site->options->view;
    return *view->as || !(view->mp > 1 || view->quant);
}

static const char *search(Arena *arena, const Folder *scanned, Quest quest, int depth)
{
    const char *tracked = tree_tracked_tag(arena, scanned);
    if (tracked)
        return into_step(arena, scanned, tracked);

    Folder *folder = folder_list(arena, scanned->site, scanned->path, scanned->relative);
    bool has_fallback = layouts_has_fallback(folder);
    folder->needs = quest.needs;
    folder->needs.any_model |= has_fallback && quest.fallbacks;
    layouts_find(folder);
    if (folder->checkpoints.count)
        return "";
    if ((!quest.inside_models && is_model(folder)) || (has_fallback && skips_copies(folder)))
        return NULL;
    quest.fallbacks = quest.fallbacks && !is_model(folder);
    for (size_t i = folder->names.count; depth > 0 && i-- > 0;) {
        const Name *name = &folder->names.items[i];
        const Folder *below = list_subfolder(arena, folder, name);
        const char *found = below ? search(arena, below, quest, depth - 1) : NULL;
        if (found)
            return path_join(arena, name->name, found);
    }
    return NULL;
}

/* A model that no family knows is the newest only if there is no other. */
static const char *search_known_first(Arena *arena, const Folder *folder, int depth, bool inside_models)
{
    Quest known = {folder->needs, inside_models, false};
    known.needs.any_model = folder->needs.merged_lora;
    const char *found = search(arena, folder, known, depth);
    found = found ? found : search(arena, folder, (Quest){folder->needs, inside_models, true}, depth);
    Quest any = {folder->needs, inside_models, true};
    any.needs.any_model = true;
    return found || folder->needs.any_model ? found : search(arena, folder, any, depth);
}

typedef struct {
    Arena *scratch;
    const Folder *folder;
    bool found;
} Probe;

static void find_known(void *argument)
{
    Probe *probe = argument;
    const Site *site = probe->folder->site;
    Quest quest = {.inside_models = true, .fallbacks = *probe->folder->relative != '\0'};
    probe->found = search(probe->scratch, folder_list(probe->scratch, site, site->root, ""), quest,
                          SEARCH_DEPTH) != NULL;
}

/* A fallback's files stay plain files in a source whose newest checkpoint is of another kind. */
static void find_other_kind(void *argument)
{
    Probe *probe = argument;
    const Site *site = probe->folder->site;
    Folder *root = folder_list(probe->scratch, site, site->root, "");
    const char *newest = tree_newest(probe->scratch, root);
    Folder *tag = newest ? list_below(probe->scratch, root, newest) : NULL;
    if (!tag)
        return;
    layouts_find(tag);
    probe->found = tag->checkpoints.count > 0;
}

static bool probe_with(void (*find)(void *), const Folder *folder, bool if_refused)
{
    Probe probe = {arena_child(folder->arena), folder, if_refused};
    Error error;
    attempt_nested(find, &probe, &error);
    arena_clear(probe.scratch);
    return probe.found;
}

/* Searching for each of many folders would make a listing quadratic. So an answer lasts while the root is
 * unchanged, for a second and ten times as long as it took. */
static bool probe_seldom(void (*find)(void *), const Folder *folder, bool if_refused)
{
    Answers *answers = folder->site->answers;
    struct stat root;
    if (!answers || !*folder->relative || stat(folder->site->root, &root))
        return probe_with(find, folder, if_refused);
    struct Answer *kept = find == find_known ? &answers->known : &answers->other_kind;
    pthread_mutex_lock(&answers->lock);
    struct Answer answer = *kept;
    pthread_mutex_unlock(&answers->lock);
    int64_t start = clock_milliseconds();
    if (start < answer.until && time_equal(answer.changed, root.st_ctim))
        return answer.found;

    answer = (struct Answer){probe_with(find, folder, if_refused), .changed = root.st_ctim};
    answer.until = start + TRUST_MILLISECONDS + 10 * (clock_milliseconds() - start);
    pthread_mutex_lock(&answers->lock);
    *kept = answer;
    pthread_mutex_unlock(&answers->lock);
    return answer.found;
}

void tree_set_needs(Folder *folder, const View *view)
{
    folder->needs = layouts_needs(folder->site, view);
    if (!folder->site->file && layouts_has_fallback(folder))
        folder->needs.any_model = !probe_seldom(find_other_kind, folder, false);
    else if (!*folder->relative && *view->as && folder_is_trainers_run(folder))
        folder->needs.any_model = true;
    else if (!folder->needs.any_model &&
             (folder->site->file || is_model(folder) || folder_name(folder, FSDP_WHOLE_FILE)))
        folder->needs.any_model = !probe_seldom(find_known, folder, true);
}

const char *tree_newest_child(Arena *arena, const Folder *folder)
{
    return search_known_first(arena, folder, 1, true);
}

const char *tree_newest(Arena *arena, const Folder *folder)
{
    return search_known_first(arena, folder, SEARCH_DEPTH, true);
}

const char *tree_newest_tag(Arena *arena, const Folder *folder)
{
    return search_known_first(arena, folder, SEARCH_DEPTH, false);
}

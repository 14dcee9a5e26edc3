#include "reshard/report/survey.h"

#include <unistd.h>

#include "reshard/base/log.h"
#include "reshard/base/pattern.h"
#include "reshard/format/diagnose.h"
#include "reshard/format/safetensors.h"
#include "reshard/layout/layout.h"
#include "reshard/tree/tree.h"

enum { DEEPEST_TAG = 8 };

const Site *survey_site(const Engine *engine)
{
    return &engine->site;
}

Folder *survey_list(Arena *arena, const Site *site, const char *relative)
{
    Resolved resolved;
    if (!site_resolve(arena, site, site->root, relative, &resolved))
        refuse_errno("cannot open %s", path_join(arena, site->root, relative));
    Folder *folder = folder_list(arena, site, resolved.path, relative);
    tree_set_needs(folder, &site->options->view);
    return folder;
}

/* With no checkpoint to read, layouts_read() only looks for stray shards. */
static void look_for_shards(void *argument)
{
    Folder *folder = argument;
    layouts_find(folder);
    if (!folder->checkpoints.count)
        layouts_read(folder);
}

static void add_tags(Arena *arena, const Site *site, const char *relative, int depth, Strings *tags)
{
    Folder *folder = survey_list(arena, site, relative);
    if (refusal_of(arena, look_for_shards, folder) || folder->checkpoints.count)
        PUSH(arena, *tags, relative);
    FOR_EACH(name, folder->names)
        if (depth < DEEPEST_TAG && name->kind == NAME_FOLDER && !name->claimed && name->name[0] != '.' &&
            !access(path_join(arena, folder->path, name->name), R_OK | X_OK))
            add_tags(arena, site, path_join(arena, relative, name->name), depth + 1, tags);
}

Strings survey_tags(Arena *arena, const Site *site)
{
    Strings tags = {0};
    add_tags(arena, site, "", 0, &tags);
    /* A tracker may name a hidden folder, or be the reason why there is no tag. */
    const char *newest = tags.count ? NULL : survey_newest(arena, site);
    if (newest)
        add_tags(arena, site, newest, DEEPEST_TAG, &tags);
    if (!tags.count)
        tree_refuse_empty(arena, survey_list(arena, site, ""),
                          survey_list(arena, site, newest ? newest : ""));
    return tags;
}

const char *survey_newest(Arena *arena, const Site *site)
{
    return tree_newest(arena, survey_list(arena, site, ""));
}

bool survey_is_inner_model(Arena *arena, const Site *site, const char *newest)
{
    const char *outer = tree_newest_tag(arena, survey_list(arena, site, ""));
    return newest && (!outer || strcmp(outer, newest) != 0);
}

static void read_folder(void *argument)
{
    Folder *folder = argument;
    layouts_find(folder);
    layouts_read(folder);
    if (!folder->checkpoints.count)
        refuse("there is no checkpoint in %s; restore its shards, or fix the tracker", folder->path);
}

Survey survey_tag(Arena *arena, const Site *site, const char *tag, bool with_optimizer)
{
    Folder *folder = survey_list(arena, site, tag);
    folder->with_optimizer = with_optimizer;
    folder->needs.description = true;
    folder->needs.tensors_only = with_optimizer && layouts_needs(site, &site->options->view).tensors_only;
    return (Survey){folder, refusal_of(arena, read_folder, folder)};
}

uint64_t survey_bytes(const Survey *survey)
{
    uint64_t bytes = 0;
    FOR_EACH(source, survey->folder->sources)
        bytes += (uint64_t)source_stat(*source)->st_size;
    return bytes;
}

Object *survey_file(Arena *arena, Source *source)
{
    const Recipe *file = recipe_source(arena, source);
    if (pattern_match("*.safetensors", source_name(source), NULL))
        return safetensors_read(arena, file, source_name(source));
    return torch_read(arena, file, source_name(source)).root;
}

bool survey_is_final_name(const char *name)
{
    for (const char *step = name; step; step = strchr(step + 1, '/')) {
        const char *start = step + (*step == '/');
        if (*start == '.' && strspn(start, ".") != strcspn(start, "/"))
            return false;
    }
    return pattern_match("*.(pt|pth|bin|ckpt|pkl|tar|safetensors)", name, NULL);
}

typedef struct {
    Arena *arena;
    Source *source;
    TorchRecords records;
} RecordSearch;

static void find_records(void *argument)
{
    RecordSearch *search = argument;
    const Recipe *file = recipe_source(search->arena, search->source);
    search->records = torch_records(search->arena, file, source_name(search->source));
}

TorchRecords survey_records(Arena *arena, Source *source)
{
    RecordSearch search = {.arena = arena, .source = source};
    const char *problem = refusal_of(arena, find_records, &search);
    if (problem && survey_is_final_name(source_name(source)))
        refuse("%s", problem);
    if (problem)
        log_notice("warning: %s", problem);
    return search.records;
}

void survey_check_length(Arena *arena, Source *source)
{
    const char *name = source_name(source);
    const Recipe *file = recipe_source(arena, source);
    if (pattern_match("*.safetensors", name, NULL) && survey_is_final_name(name) &&
        format_of(file) == FORMAT_SAFETENSORS)
        safetensors_check_length(arena, file, name);
}

bool survey_is_file(const char *path)
{
    struct stat status;
    return !stat(path, &status) && !S_ISDIR(status.st_mode) && !pattern_match("*.json", path, NULL);
}

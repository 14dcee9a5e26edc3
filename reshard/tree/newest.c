/* Which checkpoint is a folder's newest. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "reshard/layout/layout.h"
#include "reshard/tree/tree.h"

enum { MAX_TRACKER_SIZE = 1024, SEARCH_DEPTH = 3 };

static const char *const trackers[] = {"latest_checkpointed_iteration.txt", "latest"};

bool is_tracker_name(const char *name)
{
    return !strcmp(name, trackers[0]) || !strcmp(name, trackers[1]);
}

/* The tag, without the byte order mark and white space that editors add. */
static const char *read_tracker(Arena *arena, const Folder *folder, const char *tracker)
{
    const char *path = path_join(arena, folder->path, tracker);
    const Recipe *file = recipe_source(arena, source_open(arena, path, path));
    if (recipe_size(file) > MAX_TRACKER_SIZE)
        refuse("%s is too long to be a tracker; it should hold just the name of the newest tag", path);
    char *text = recipe_load(arena, file);
    if (strlen(text) != recipe_size(file))
        refuse("%s is not plain text; save it as UTF-8 with just the name of the newest tag", path);
    if (!strncmp(text, "\xef\xbb\xbf", 3))
        text += 3;
    while (isspace((unsigned char)*text))
        text++;
    for (char *end = text + strlen(text); end > text && (isspace((unsigned char)end[-1]) || end[-1] == '/');)
        *--end = '\0';
    if (!strncmp(text, "./", 2))
        text += 2;
    if (!*text)
        refuse("%s is empty; write the name of the newest tag in it, or give the tag's folder as the source",
               path);
    return text;
}

static bool is_subfolder(const Folder *folder, const char *name)
{
    return folder_name(folder, name) && folder_name(folder, name)->kind == NAME_FOLDER;
}

static bool has_file(const Folder *folder, const char *name)
{
    return folder_name(folder, name) && folder_name(folder, name)->kind == NAME_FILE;
}

static const char *tracked_tag(Arena *arena, const Folder *folder, const char *tracker)
{
    const char *tag = read_tracker(arena, folder, tracker);
    if (is_subfolder(folder, arena_copy(arena, tag, strcspn(tag, "/"))) && !strstr(tag, ".."))
        return tag;
    if (strspn(tag, "0123456789") == strlen(tag)) {
        const char *iteration = arena_printf(arena, "iter_%07llu", strtoull(tag, NULL, 10));
        if (is_subfolder(folder, iteration))
            return iteration;
        /* Megatron on DeepSpeed writes both trackers, and only DeepSpeed's names the folder. */
        if (tracker != trackers[1] && has_file(folder, trackers[1]))
            return tracked_tag(arena, folder, trackers[1]);
    }
    refuse("%s%s names the tag \"%s\", but there is no such folder beside it; restore the tag, or mend the "
           "tracker",
           folder->label, tracker, tag);
}

static bool is_closed(const char *folder)
{
    return access(folder, R_OK | X_OK) && errno == EACCES;
}

static const char *search(Arena *arena, const Folder *scanned, int depth)
{
    for (size_t i = 0; i < COUNT_OF(trackers); i++)
        if (has_file(scanned, trackers[i]))
            return tracked_tag(arena, scanned, trackers[i]);

    Folder *folder = folder_list(arena, scanned->site, scanned->path, scanned->relative);
    layouts_find(folder);
    if (folder->checkpoints.count)
        return "";
    for (size_t i = folder->names.count; depth > 0 && i-- > 0;) {
        const Name *name = &folder->names.items[i];
        Resolved below;
        if (name->kind != NAME_FOLDER || name->name[0] == '.' ||
            !site_resolve(arena, folder->site, folder->path, name->name, &below) || is_closed(below.path))
            continue;
        const char *relative = path_join(arena, folder->relative, name->name);
        const char *found = search(arena, folder_list(arena, folder->site, below.path, relative), depth - 1);
        if (found)
            return path_join(arena, name->name, found);
    }
    return NULL;
}

const char *tree_newest_child(Arena *arena, const Folder *folder)
{
    return search(arena, folder, 1);
}

const char *tree_newest(Arena *arena, const Folder *folder)
{
    return search(arena, folder, SEARCH_DEPTH);
}

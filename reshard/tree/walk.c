/* What a view holds: the source's tree, less the files of its checkpoints, plus the virtual files of their
 * plans. */
#include <errno.h>

#include "reshard/descriptor/descriptor.h"
#include "reshard/tree/tree.h"

/* A converted checkpoint brings its own tracker or configuration, so a job could not find it in a tag: the
 * root, and any folder of tags, shows the newest. */
const Presentation *tree_shown_in(Request *request, Scan scan)
{
    const Folder *folder = scan.folder;
    bool leads_to_tags = !*folder->relative;
    if (!*request->view->as || folder->checkpoints.count || scan.summary)
        return tree_present(request, scan);
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        leads_to_tags |= folder_name(folder, tracker_names[tracker]) != NULL;
    const char *newest = leads_to_tags ? scan_newest_tag(request, scan) : NULL;
    return tree_present(request, newest ? tree_descend(request, scan, newest) : scan);
}

static bool is_outdated(Request *request, const Presentation *presentation, Scan scan, const Name *name)
{
    if (!*request->view->as || !presentation->reader || name->kind != NAME_FILE)
        return false;
    return is_tracker_name(name->name) || outdated_includes(&presentation->outdated, name->name) ||
           (presentation->folder == scan.folder && strings_contain(&presentation->descriptors, name->name)) ||
           descriptor_subfolder(request->arena, scan.folder, name->name);
}

static bool is_shown(Request *request, const Presentation *presentation, Scan scan, const Name *name)
{
    return name && !name->claimed && name->kind != NAME_UNUSABLE &&
           !map_get(&presentation->by_path, name->name) && !is_outdated(request, presentation, scan, name);
}

/* NULL if the view has nothing of the source under this name. */
static const Name *source_name_of(Request *request, Scan scan, const char *name)
{
    RngFiles rng = is_rng_name(name) ? tree_rng_files(request, scan) : (RngFiles){0};
    if (map_get(&rng.sources, name) || map_get(&rng.replaced, name))
        return map_get(&rng.sources, name);
    return folder_name(scan.folder, name);
}

PathEnd tree_resolve(Request *request, const char *path)
{
    PathEnd end = {.scan = tree_scan(request, "")};
    Scan above = {0};
    for (const char *rest = path; *rest; rest += *rest == '/') {
        if (end.name) {
            above = end.scan;
            end.scan = tree_descend(request, above, end.name->name);
        }
        end.presentation = tree_shown_in(request, end.scan);
        end.virtual = path_is_above(rest) ? NULL : map_get(&end.presentation->by_path, rest);
        if (end.virtual)
            return end;

        const char *name = arena_copy(request->arena, rest, strcspn(rest, "/"));
        rest += strlen(name);
        end.name = source_name_of(request, end.scan, name);
        if (!is_shown(request, end.presentation, end.scan, end.name) ||
            (*rest && end.name->kind != NAME_FOLDER))
            refuse_code(ENOENT, "this view has no %s", path);
    }
    if (end.name)
        tree_find_stand_in(request, &end, above);
    return end;
}

void tree_list(Request *request, const char *path,
               void (*each)(void *context, const char *name, bool is_folder), void *context)
{
    PathEnd end = tree_resolve(request, path);
    if (end.virtual ? !end.virtual->is_folder : end.name && end.name->kind != NAME_FOLDER)
        refuse_code(ENOTDIR, "%s is not a folder", path);

    const Presentation *presentation = end.presentation;
    if (!end.virtual) {
        Scan scan = end.name ? tree_descend(request, end.scan, end.name->name) : end.scan;
        presentation = tree_shown_in(request, scan);
        RngFiles rng = tree_rng_files(request, scan);
        FOR_EACH(name, rng.names)
            each(context, *name, false);
        FOR_EACH(name, scan.folder->names)
            if (!map_get(&rng.replaced, name->name) && !map_get(&rng.sources, name->name) &&
                is_shown(request, presentation, scan, name))
                each(context, name->name, name->kind == NAME_FOLDER);
    }
    const char *within = end.virtual ? end.virtual->path : "";
    FOR_EACH(virtual, presentation->virtuals)
        if (!strcmp(path_parent(request->arena, (*virtual)->path), within))
            each(context, path_base((*virtual)->path), (*virtual)->is_folder);
}

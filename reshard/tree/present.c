/* What a view holds: the source's tree, less the files of its checkpoints, plus the virtual files of their
 * plans. */
#include <errno.h>

#include "reshard/base/log.h"
#include "reshard/convert/convert.h"
#include "reshard/scan/descriptor.h"
#include "reshard/tree/tree.h"

static bool is_above(const char *path)
{
    return !strncmp(path, "../", 3);
}

/* ---- Presenting one folder ---- */

typedef struct {
    const Request *request;
    const Folder *folder;
    const char *view_name;
} Order;

static void add_virtual(Arena *arena, Presentation *presentation, const char *path, const VirtualFile *file)
{
    const Virtual *earlier = map_get(&presentation->by_path, path);
    if (earlier && (!file || file->origin))
        return;
    if (earlier)
        refuse(
            "%s holds several checkpoints, and this view would call a file of each %s; put them in separate "
            "folders",
            presentation->folder->label, path);
    if (!is_above(path) && strchr(path, '/'))
        add_virtual(arena, presentation, path_parent(arena, path), NULL);
    Virtual *virtual = NEW(arena, Virtual);
    *virtual = (Virtual){path, file};
    map_set(arena, &presentation->by_path, path, virtual);
    PUSH(arena, presentation->virtuals, virtual);
}

static void *make_presentation(Arena *arena, void *context)
{
    const Order *order = context;
    const Engine *engine = order->request->engine;
    const char *root =
        engine->location_is_named ? path_join(arena, engine->location, order->view_name) : engine->location;
    const char *location = arena_strdup(arena, path_join(arena, root, order->folder->relative));

    Presentation *presentation = NEW(arena, Presentation);
    presentation->folder = order->folder;
    FOR_EACH(checkpoint, order->folder->checkpoints) {
        const Plan *plan = plan_make(arena, *checkpoint, order->request->view, location);
        PUSH(arena, presentation->plans, plan);
        FOR_EACH(file, plan->files)
            add_virtual(arena, presentation, file->path, file);
        FOR_EACH(notice, plan->notices)
            log_notice("%s", *notice);
    }
    return presentation;
}

const Presentation *tree_present(Request *request, Scan scan)
{
    char name[VIEW_NAME_SIZE];
    view_name(request->view, name);
    Order order = {request, scan.folder, name};
    Item *item = memo_get(request->engine->memo, request->arena, scan.item, name, make_presentation, &order);
    Presentation *held = NEW(request->arena, Presentation);
    *held = *(const Presentation *)item_value(item);
    held->item = item;
    return held;
}

/* ---- Files that a subfolder's checkpoint rewrites ---- */

static bool some_family_rewrites(const Catalog *catalog, const char *path)
{
    FOR_EACH(family, catalog->families)
        FOR_EACH(config, (*family)->configs)
            if (!strcmp(config->file, path))
                return true;
    return false;
}

static void find_stand_in(Request *request, Target *target)
{
    Arena *arena = request->arena;
    const Folder *folder = target->scan.folder;
    if (target->name->kind != NAME_FILE || folder->site->descriptor)
        return;
    const char *path = arena_printf(arena, "../%s", target->name->name);
    const char *owner = descriptor_subfolder(arena, folder, target->name->name);
    if (!owner && some_family_rewrites(folder->site->catalog, path))
        owner = tree_newest_child(arena, folder);
    if (!owner || !*owner || strchr(owner, '/'))
        return;
    target->presentation = tree_present(request, tree_descend(request, target->scan, owner));
    target->virtual = map_get(&target->presentation->by_path, path);
}

/* ---- Walking ---- */

/* The presentation whose virtual files lie in this folder. A converted checkpoint brings its own tracker or
 * configuration, so a job could not find it in a tag: the root, and any folder of tags, shows the newest. */
static const Presentation *shown_in(Request *request, Scan scan)
{
    const Folder *folder = scan.folder;
    bool leads_to_tags = !*folder->relative;
    if (!*request->view->as || folder->checkpoints.count)
        return tree_present(request, scan);
    FOR_EACH(name, folder->names)
        leads_to_tags |= is_tracker_name(name->name);
    const char *newest = leads_to_tags ? tree_newest(request->arena, folder) : NULL;
    return tree_present(request, newest ? tree_descend(request, scan, newest) : scan);
}

static bool is_outdated(Request *request, const Presentation *presentation, Scan scan, const Name *name)
{
    if (!*request->view->as || !presentation->plans.count || name->kind != NAME_FILE)
        return false;
    return convert_outdates(presentation->plans.items[0], name->name) ||
           descriptor_subfolder(request->arena, scan.folder, name->name);
}

static bool is_shown(Request *request, const Presentation *presentation, Scan scan, const Name *name)
{
    return name && !name->claimed && name->kind != NAME_UNUSABLE &&
           !map_get(&presentation->by_path, name->name) && !is_outdated(request, presentation, scan, name);
}

Target tree_resolve(Request *request, const char *path)
{
    Target target = {.scan = tree_scan(request, "")};
    for (const char *rest = path; *rest; rest += *rest == '/') {
        if (target.name)
            target.scan = tree_descend(request, target.scan, target.name->name);
        target.presentation = shown_in(request, target.scan);
        target.virtual = is_above(rest) ? NULL : map_get(&target.presentation->by_path, rest);
        if (target.virtual)
            return target;

        const char *name = arena_copy(request->arena, rest, strcspn(rest, "/"));
        rest += strlen(name);
        target.name = folder_name(target.scan.folder, name);
        if (!is_shown(request, target.presentation, target.scan, target.name) ||
            (*rest && target.name->kind != NAME_FOLDER))
            refuse_code(ENOENT, "this view has no %s", path);
    }
    if (target.name)
        find_stand_in(request, &target);
    return target;
}

void tree_list(Request *request, const char *path,
               void (*each)(void *context, const char *name, bool is_folder), void *context)
{
    Target target = tree_resolve(request, path);
    if (target.virtual ? target.virtual->file != NULL : target.name && target.name->kind != NAME_FOLDER)
        refuse_code(ENOTDIR, "%s is not a folder", path);

    const Presentation *presentation = target.presentation;
    if (!target.virtual) {
        Scan scan = target.name ? tree_descend(request, target.scan, target.name->name) : target.scan;
        presentation = shown_in(request, scan);
        FOR_EACH(name, scan.folder->names)
            if (is_shown(request, presentation, scan, name))
                each(context, name->name, name->kind == NAME_FOLDER);
    }
    const char *within = target.virtual ? target.virtual->path : "";
    FOR_EACH(virtual, presentation->virtuals)
        if (!strcmp(path_parent(request->arena, (*virtual)->path), within))
            each(context, path_base((*virtual)->path), !(*virtual)->file);
}

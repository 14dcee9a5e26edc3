/* What a view holds: the source's tree, less the files of its checkpoints, plus the virtual files of their
 * plans. */
#include <errno.h>

#include "reshard/base/log.h"
#include "reshard/convert/convert.h"
#include "reshard/scan/descriptor.h"
#include "reshard/scan/yaml_folder.h"
#include "reshard/tree/tree.h"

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
    if (!path_is_above(path) && strchr(path, '/'))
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

static void take_stand_in(Request *request, Target *target, Scan owner, const char *path)
{
    target->presentation = tree_present(request, owner);
    target->virtual = map_get(&target->presentation->by_path, path);
}

/* A configuration that all the tags of `home` share follows the newest. */
static void follow_newest(Request *request, Target *target, Scan home, const char *path)
{
    const char *newest = tree_newest_child(request->arena, home.folder);
    if (newest && *newest && !strchr(newest, '/'))
        take_stand_in(request, target, tree_descend(request, home, newest), path);
}

/* A scan does not watch the folder above it, so it may be older than the descriptor. */
static Scan described_scan(Request *request, Scan home, const char *subfolder, const char *descriptor)
{
    Scan scan = tree_descend(request, home, subfolder);
    if (map_get(&scan.folder->neighbours, descriptor))
        return scan;
    item_forget(scan.item);
    return tree_descend(request, home, subfolder);
}

/* `above` is the scan of the folder that holds the target's, or has no folder. */
static void find_stand_in(Request *request, Target *target, Scan above)
{
    Arena *arena = request->arena;
    const Folder *folder = target->scan.folder;
    const Catalog *catalog = folder->site->catalog;
    const char *name = target->name->name;
    if (target->name->kind != NAME_FILE || folder->site->descriptor)
        return;
    const char *path = arena_printf(arena, "../%s", name);
    const char *described = descriptor_subfolder(arena, folder, name);
    const char *as_yaml_folder = arena_printf(arena, "%s/", path_base(folder->relative));
    if (described)
        take_stand_in(request, target, described_scan(request, target->scan, described, path), path);
    else if (above.folder && is_yaml_file(name) && some_family_rewrites(catalog, as_yaml_folder))
        follow_newest(request, target, above, arena_printf(arena, "../%s%s", as_yaml_folder, name));
    else if (some_family_rewrites(catalog, path))
        follow_newest(request, target, target->scan, path);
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

static bool is_descriptor_of(const Checkpoint *checkpoint, const char *name)
{
    if (!checkpoint->descriptor)
        return false;
    FOR_EACH(twin, checkpoint->descriptor->twins)
        if (!strcmp((*twin)->file, name))
            return true;
    return !strcmp(checkpoint->descriptor->file, name);
}

static bool is_outdated(Request *request, const Presentation *presentation, Scan scan, const Name *name)
{
    if (!*request->view->as || !presentation->plans.count || name->kind != NAME_FILE)
        return false;
    FOR_EACH(checkpoint, scan.folder->checkpoints)
        if (is_descriptor_of(*checkpoint, name->name))
            return true;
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
    Scan above = {0};
    for (const char *rest = path; *rest; rest += *rest == '/') {
        if (target.name) {
            above = target.scan;
            target.scan = tree_descend(request, above, target.name->name);
        }
        target.presentation = shown_in(request, target.scan);
        target.virtual = path_is_above(rest) ? NULL : map_get(&target.presentation->by_path, rest);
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
        find_stand_in(request, &target, above);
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

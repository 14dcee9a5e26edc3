/* A view's descriptors, which lead to its own files. */
#include "reshard/plan/rewrite.h"
#include "reshard/layout/descriptor/descriptor.h"

static Object *list_paths(Arena *arena, const Strings *paths, bool bare)
{
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(path, *paths)
        object_append(arena, list, object_string(arena, bare ? path_base(*path) : *path));
    return list;
}

Object *descriptor_rewrite(Arena *arena, const Descriptor *descriptor, const Strings *shards,
                           const Strings *whole, int mp)
{
    Object *json = object_clone(arena, descriptor->json, NULL);
    Object *lists = object_get(json, "checkpoints");
    const Strings *listed = shards->count ? shards : whole;
    bool has_base = object_get(json, "base_dir");
    if (has_base && listed->count)
        object_set(arena, json, "base_dir", object_string(arena, path_parent(arena, listed->items[0])));
    /* Only the loader of this form heeds `base_dir` everywhere. */
    if (object_is_mapping(lists)) {
        object_set(arena, lists, "tp", list_paths(arena, shards, has_base));
        if (whole->count)
            object_set(arena, lists, "non_tp", list_paths(arena, whole, has_base));
    } else {
        object_set(arena, json, "checkpoints", list_paths(arena, listed, false));
    }

    const char *sizes[] = {"mp_size", "tp_size"};
    for (size_t i = 0; shards->count && i < COUNT_OF(sizes); i++)
        object_replace(arena, json, sizes[i], object_int(arena, mp));
    return json;
}

static Strings absolute_paths(Arena *arena, const Object *json, const Object *list)
{
    const char *base = object_text(object_get(json, "base_dir"));
    Strings paths = {0};
    for (size_t i = 0; list && i < list->items.count; i++)
        PUSH(arena, paths, path_join(arena, base ? base : "", object_text(list->items.items[i])));
    return paths;
}

/* A duplicate's copy for the same view, given the first descriptor as `rewritten` for it. */
static Object *rewrite_duplicate(Arena *arena, const Descriptor *duplicate, const Object *rewritten, int mp)
{
    const Object *lists = object_get(rewritten, "checkpoints");
    const Object *cut = duplicate->shards.count ? lists : NULL;
    const Object *uncut = duplicate->whole.count ? lists : NULL;
    bool is_split = object_is_mapping(lists);
    Strings shards = absolute_paths(arena, rewritten, is_split ? object_get(lists, "tp") : cut);
    Strings whole = absolute_paths(arena, rewritten, is_split && uncut ? object_get(lists, "non_tp") : uncut);

    Object *json = descriptor_rewrite(arena, duplicate, &shards, &whole, mp);
    if (object_get(rewritten, "dtype"))
        object_set(arena, json, "dtype", object_get(rewritten, "dtype"));
    return json;
}

void descriptor_add_duplicates(Plan *plan)
{
    const Descriptor *descriptor = plan->model->templates.descriptor;
    const Object *rewritten = NULL;
    FOR_EACH(file, plan->files)
        if (descriptor && !strcmp(file->path, descriptor->file))
            rewritten = file->subject;
    if (!rewritten)
        return;
    FOR_EACH(duplicate, descriptor->duplicates)
        plan_add_json(plan, (*duplicate)->file,
                      rewrite_duplicate(plan->arena, *duplicate, rewritten, plan->sizes.mp),
                      (*duplicate)->file);
}

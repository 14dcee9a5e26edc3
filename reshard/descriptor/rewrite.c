/* A view's descriptors, which lead to its own files. */
#include "reshard/plan/rewrite.h"
#include "reshard/descriptor/descriptor.h"

static Object *list_paths(Arena *arena, const Strings *paths, bool bare)
{
    Object *list = object_container(arena, OBJECT_LIST);
    FOR_EACH(path, *paths)
        object_append(arena, list, object_string(arena, bare ? path_base(*path) : *path));
    return list;
}

static Object *rewrite(Arena *arena, const Descriptor *descriptor, const Strings *shards,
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

static void add_file(Plan *plan, const Descriptor *descriptor, const Strings *shards, const Strings *whole,
                     Object *dtype)
{
    Object *json = rewrite(plan->arena, descriptor, shards, whole, plan->sizes.mp);
    if (dtype)
        object_set(plan->arena, json, "dtype", dtype);
    plan_add_json(plan, descriptor->file, json, descriptor->file);
}

void descriptor_add_files(Plan *plan, const Strings *shards, const Strings *whole)
{
    const Descriptor *first = plan->model->templates.descriptor;
    Object *dtype = object_get(first->json, "dtype");
    if (first->is_inference && plan->view.dtype && object_text(dtype) && !object_matches(dtype, "int8"))
        dtype = object_string(plan->arena, plan->view.dtype->name);

    add_file(plan, first, shards, whole, dtype);
    FOR_EACH(duplicate, first->duplicates)
        add_file(plan, *duplicate, shards, whole, dtype);
}

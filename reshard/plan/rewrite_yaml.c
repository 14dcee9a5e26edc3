/* A view's copy of a folder of YAML files. */
#include "reshard/plan/rewrite.h"
#include "reshard/store/yaml_folder.h"

static const char *key_of(const Field *field)
{
    return field->path + (*field->path == '+');
}

static const Recipe *edit_file(Arena *arena, const YamlFile *file, const Fields *fields,
                               const Fields *additions)
{
    Object *changes = object_container(arena, OBJECT_DICT);
    FOR_EACH(field, *additions)
        object_set(arena, changes, key_of(field), field->value);
    FOR_EACH(old, file->yaml.root->members) {
        const char *name = yaml_setting_name(arena, old->key);
        FOR_EACH(field, *fields)
            if (!strcmp(name, key_of(field)))
                object_put(arena, changes, old->key, field->value);
    }
    Buffer text = yaml_edit(arena, &file->yaml, changes);
    return recipe_literal(arena, text.items, text.count);
}

static const Recipe *build_edited(Arena *arena, const VirtualFile *file)
{
    (void)arena;
    return file->subject;
}

void plan_rewrite_yaml(Plan *plan, const Neighbour *folder, const Fields *fields)
{
    Fields additions = {0};
    bool changes = false;
    FOR_EACH(field, *fields) {
        const Object *old = object_get(folder->content, key_of(field));
        bool is_added = !old && *field->path == '+';
        changes |= is_added || (old && !object_equal(old, field->value));
        if (is_added)
            PUSH(plan->arena, additions, *field);
    }
    if (!changes)
        return;
    /* A virtual file hides the whole folder of the source, so the others are served as virtual files too. */
    FOR_EACH(file, folder->yaml->files) {
        const Recipe *bytes = file->bytes;
        if (yaml_has_settings(&file->yaml)) {
            bytes = edit_file(plan->arena, file, fields, &additions);
            additions.count = 0;
        }
        plan_add(
            plan,
            (VirtualFile){.path = file->path, .build = build_edited, .subject = bytes, .origin = file->path});
    }
}

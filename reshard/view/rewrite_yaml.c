/* YAML is edited as text, so that its comments and spelling stay. */
#include "reshard/format/json.h"
#include "reshard/scan/yaml_folder.h"
#include "reshard/view/rewrite.h"

typedef struct {
    Arena *arena;
    const Recipe *original;
    VECTOR(const Recipe *) parts;
    size_t copied;
} Editor;

static const char *key_of(const Setting *setting)
{
    return setting->path + (*setting->path == '+');
}

static void replace(Editor *editor, size_t begin, size_t end, const char *text)
{
    Arena *arena = editor->arena;
    PUSH(arena, editor->parts, recipe_slice(arena, editor->original, editor->copied, begin - editor->copied));
    PUSH(arena, editor->parts, recipe_literal(arena, text, strlen(text)));
    editor->copied = end;
}

static void add_setting(Editor *editor, const Yaml *yaml, const Setting *setting)
{
    const char *text = arena_printf(editor->arena, "\"%s\": %s%s\n%*s", key_of(setting),
                                    json_write_compact(editor->arena, setting->value),
                                    yaml->is_flow ? "," : "", (int)yaml->first_column, "");
    replace(editor, yaml->first_key, yaml->first_key, text);
}

static const Recipe *edit_file(Arena *arena, const YamlFile *file, const Settings *settings,
                               const Settings *additions)
{
    Editor editor = {.arena = arena, .original = file->bytes};
    FOR_EACH(setting, *additions)
        add_setting(&editor, &file->yaml, setting);
    FOR_EACH(old, file->yaml.settings)
        FOR_EACH(setting, *settings)
            if (!strcmp(old->key, key_of(setting)) && !object_equal(old->value, setting->value) &&
                old->begin >= editor.copied)
                replace(&editor, old->begin, old->end,
                        arena_printf(arena, "%s%s", old->begin == old->end ? " " : "",
                                     json_write_compact(arena, setting->value)));
    replace(&editor, recipe_size(file->bytes), recipe_size(file->bytes), "");
    return recipe_concat(arena, editor.parts.items, editor.parts.count);
}

static const Recipe *build_edited(Arena *arena, const VirtualFile *file)
{
    (void)arena;
    return file->subject;
}

void plan_rewrite_yaml(Plan *plan, const Neighbour *folder, const Settings *settings)
{
    Settings additions = {0};
    bool changes = false;
    FOR_EACH(setting, *settings) {
        const Object *old = object_get(folder->content, key_of(setting));
        bool is_added = !old && *setting->path == '+';
        changes |= is_added || (old && !object_equal(old, setting->value));
        if (is_added)
            PUSH(plan->arena, additions, *setting);
    }
    if (!changes)
        return;
    /* A virtual file hides the whole folder of the source, so the others are served as virtual files too. */
    FOR_EACH(file, folder->yaml->files) {
        const Recipe *bytes = file->bytes;
        if (file->yaml.has_keys) {
            bytes = edit_file(plan->arena, file, settings, &additions);
            additions.count = 0;
        }
        plan_add(
            plan,
            (VirtualFile){.path = file->path, .build = build_edited, .subject = bytes, .origin = file->path});
    }
}

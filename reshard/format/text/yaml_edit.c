/* YAML is edited as text, so that its comments and spelling stay.
 *
 *     a: &n 2          a: 4              an anchor goes with its value, so its aliases are written out
 *     b: *n       ->   b: 2
 *     <<: *base        "c": 4            a merged mapping may be shared, so its key is overridden
 *                      <<: *base
 */
#include <math.h>
#include <stdlib.h>

#include "reshard/format/text/json.h"
#include "reshard/format/text/yaml.h"

typedef struct {
    YamlSpan span;
    const char *text;
} Edit;

typedef VECTOR(Edit) Edits;

static const char *spell(Arena *arena, const Object *value);

static const char *spell_container(Arena *arena, const Object *value)
{
    Buffer text = {0};
    buffer_printf(arena, &text, object_is_mapping(value) ? "{" : "[");
    FOR_EACH(item, value->items)
        buffer_printf(arena, &text, "%s%s", text.count > 1 ? "," : "", spell(arena, *item));
    FOR_EACH(member, value->members)
        buffer_printf(arena, &text, "%s%s: %s", text.count > 1 ? "," : "", spell(arena, member->key),
                      spell(arena, member->value));
    buffer_printf(arena, &text, object_is_mapping(value) ? "}" : "]");
    return text.items;
}

/* As in JSON, but for floats: PyYAML takes one without a point for a string. */
static const char *spell(Arena *arena, const Object *value)
{
    const char *json = json_write_compact(arena, value); /* which refuses a cycle */
    if (object_is_container(value))
        return spell_container(arena, value);
    if (value->kind != OBJECT_FLOAT || strchr(json, '.'))
        return json;
    if (!isfinite(value->real))
        return isnan(value->real) ? ".nan" : value->real < 0 ? "-.inf" : ".inf";
    int digits = (int)strcspn(json, "e");
    return arena_printf(arena, "%.*s.0%s", digits, json, json + digits);
}

static void write_block(Arena *arena, Buffer *text, const Object *mapping, int indent)
{
    FOR_EACH(member, mapping->members) {
        bool is_block = object_is_mapping(member->value) && member->value->members.count;
        buffer_printf(arena, text, "%*s%s:%s%s\n", indent, "", spell(arena, member->key), is_block ? "" : " ",
                      is_block ? "" : spell(arena, member->value));
        if (is_block)
            write_block(arena, text, member->value, indent + 2);
    }
}

const char *yaml_write(Arena *arena, const Object *root)
{
    Buffer text = {0};
    json_write_compact(arena, root); /* which refuses a cycle */
    write_block(arena, &text, root, 0);
    return text.count ? text.items : "{}\n";
}

static bool is_replaced(const Edits *edits, size_t offset)
{
    FOR_EACH(edit, *edits)
        if (edit->span.begin <= offset && offset < edit->span.end)
            return true;
    return false;
}

static void replace_value(Arena *arena, const Yaml *yaml, YamlSpan span, const Object *value, Edits *edits)
{
    /* A block scalar takes in the line breaks after it. */
    while (span.end > span.begin && strchr(" \r\n", yaml->text[span.end - 1]))
        span.end--;
    PUSH(arena, *edits,
         (Edit){span, arena_printf(arena, "%s%s", span.begin == span.end ? " " : "", spell(arena, value))});
}

/* Returns the text of the entry that must be added for it, or "". */
static const char *set_member(Arena *arena, const Yaml *yaml, const Member *change, Edits *edits)
{
    bool is_written = false;
    FOR_EACH(entry, yaml->entries) {
        if (strcmp(entry->key, object_text(change->key)) != 0)
            continue;
        is_written = true;
        if (!object_equal(entry->value, change->value))
            replace_value(arena, yaml, entry->span, change->value, edits);
    }
    if (is_written || object_equal(object_find(yaml->root, change->key), change->value))
        return "";
    return arena_printf(arena, "%s: %s%s\n%*s", spell(arena, change->key), spell(arena, change->value),
                        yaml->is_flow ? "," : "", (int)yaml->first_column, "");
}

static int by_place(const void *left, const void *right)
{
    const YamlSpan *a = &((const Edit *)left)->span, *b = &((const Edit *)right)->span;
    return a->begin != b->begin ? (a->begin > b->begin) - (a->begin < b->begin)
                                : (a->end > b->end) - (a->end < b->end);
}

static Edits plan_edits(Arena *arena, const Yaml *yaml, const Object *changes)
{
    Edits values = {0};
    const char *added = "";
    FOR_EACH(change, changes->members)
        added = arena_printf(arena, "%s%s", added, set_member(arena, yaml, change, &values));

    Edits edits = {0};
    PUSH(arena, edits, (Edit){{yaml->first_key, yaml->first_key}, added});
    FOR_EACH(value, values)
        PUSH(arena, edits, *value);
    FOR_EACH(alias, yaml->aliases)
        if (is_replaced(&values, alias->anchor) && !is_replaced(&values, alias->span.begin))
            PUSH(arena, edits, (Edit){alias->span, spell(arena, alias->value)});
    qsort(edits.items, edits.count, sizeof(Edit), by_place);
    return edits;
}

typedef struct {
    Arena *scratch;
    const Yaml *yaml;
    const Object *changes;
    Buffer text;
} Result;

static void read_back(void *argument)
{
    const Result *result = argument;
    Object *wanted = object_clone(result->scratch, result->yaml->root, NULL);
    FOR_EACH(change, result->changes->members)
        object_put(result->scratch, wanted, change->key, change->value);
    Yaml edited = yaml_read(result->scratch, result->text.items, result->text.count, result->yaml->name);
    if (!object_equal(edited.root, wanted))
        refuse("other values would change");
}

Buffer yaml_edit(Arena *arena, const Yaml *yaml, const Object *changes)
{
    Result result = {arena_child(arena), yaml, changes, {0}};
    Edits edits = plan_edits(result.scratch, yaml, changes);
    size_t copied = 0;
    FOR_EACH(edit, edits) {
        buffer_append(arena, &result.text, yaml->text + copied, edit->span.begin - copied);
        buffer_append(arena, &result.text, edit->text, strlen(edit->text));
        copied = edit->span.end;
    }
    buffer_append(arena, &result.text, yaml->text + copied, yaml->size - copied);

    Error error;
    if (!attempt_nested(read_back, &result, &error)) {
        refuse("%s is written so that %s cannot be set in it; write each of those as a plain `key: value`",
               yaml->name, json_write_compact(arena, changes));
    }
    arena_clear(result.scratch);
    return result.text;
}

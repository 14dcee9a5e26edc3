#include "reshard/family/reader.h"

static const char *optional_text(const Reader *reader, const Object *object, const char *key)
{
    return object_get(object, key) ? read_text(reader, object_get(object, key)) : NULL;
}

static void read_traits(Reader *reader, const Object *value, Conversion *conversion)
{
    FOR_EACH(member, read_object(reader, value, NULL)->members)
        PUSH(reader->arena, conversion->traits,
             (Trait){read_fact(reader, member->key), read_expr(reader, member->value)});
}

static void read_parts(Reader *reader, const Object *value, Conversion *conversion)
{
    FOR_EACH(item, read_list(reader, value)->items) {
        const Object *json = read_object(reader, *item, "name if shape vocab");
        PartRule part = {.name = read_pattern(reader, read_member(reader, json, "name")),
                         .condition = read_expr(reader, object_get(json, "if")),
                         .shape = read_expr(reader, read_member(reader, json, "shape")),
                         .is_vocab = read_flag(reader, object_get(json, "vocab"))};
        PUSH(reader->arena, conversion->parts, part);
    }
}

static void read_names(Reader *reader, const Object *value, Conversion *conversion)
{
    FOR_EACH(item, read_list(reader, value)->items) {
        const Object *json =
            read_object(reader, *item, "name holds if groups blank transposed rotary_pairs read_only about");
        const Object *blank = object_get(json, "blank");
        NameRule rule = {.place = reader_place(reader, json),
                         .name = read_pattern(reader, read_member(reader, json, "name")),
                         .condition = read_expr(reader, object_get(json, "if")),
                         .groups = read_expr(reader, object_get(json, "groups")),
                         .blank = blank ? read_pattern(reader, blank) : NULL,
                         .transposed = read_flag(reader, object_get(json, "transposed")),
                         .rotary_pairs = read_flag(reader, object_get(json, "rotary_pairs")),
                         .read_only = read_flag(reader, object_get(json, "read_only"))};
        read_patterns(reader, read_member(reader, json, "holds"), &rule.holds);
        if (rule.holds.count > MAX_FUSED)
            reader_refuse(reader, json, "a tensor holds at most %d parts", MAX_FUSED);
        PUSH(reader->arena, conversion->names, rule);
    }
}

static void read_target(Reader *reader, const Object *value, Conversion *conversion)
{
    read_object(reader, value, "name if whole dialects tag tracker");
    if (conversion->as)
        return;
    conversion->as = read_text(reader, read_member(reader, value, "name"));
    conversion->suits = read_expr(reader, object_get(value, "if"));
    conversion->is_whole = read_flag(reader, object_get(value, "whole"));
    conversion->tag = optional_text(reader, value, "tag");
    conversion->tracker = conversion->tag ? optional_text(reader, value, "tracker") : NULL;
    if (object_get(value, "dialects"))
        read_texts(reader, object_get(value, "dialects"), &conversion->dialects);
}

void read_conversion(Reader *reader, Object *value, void *field)
{
    Conversion *conversion = field;
    read_object(reader, value, "traits parts names require unmapped stale as document files");
    FOR_EACH(member, value->members) {
        const char *key = object_text(member->key);
        if (!strcmp(key, "traits"))
            read_traits(reader, member->value, conversion);
        else if (!strcmp(key, "parts"))
            read_parts(reader, member->value, conversion);
        else if (!strcmp(key, "names"))
            read_names(reader, member->value, conversion);
        else if (!strcmp(key, "require"))
            read_checks(reader, member->value, &conversion->require);
        else if (!strcmp(key, "unmapped"))
            read_assignments(reader, member->value, &conversion->unmapped);
        else if (!strcmp(key, "stale"))
            read_patterns(reader, member->value, &conversion->stale);
        else if (!strcmp(key, "as"))
            read_target(reader, member->value, conversion);
        else if (!strcmp(key, "document"))
            read_assignments(reader, member->value, &conversion->document);
        else
            read_configs(reader, member->value, &conversion->files);
    }
}

#include "reshard/rules/lineage.h"

#include "reshard/format/text/json.h"

RulesFile *rules_file_parse(Arena *arena, const char *name, const char *text, size_t size)
{
    RulesFile *file = NEW(arena, RulesFile);
    file->name = name;
    file->parsed = NEW(arena, Map);
    file->mentions = NEW(arena, Map);
    file->read_keys = NEW(arena, Strings);
    file->root = json_read(arena, text, size, name);
    Parser parser = {.arena = arena, .file = file};
    const Object *family = object_get(file->root, "family");
    const Object *defines = family ? family : object_get(file->root, "architecture");
    file->defines = defines ? read_text(&parser, defines) : NULL;
    file->is_architecture = defines != family;
    if (!file->is_architecture)
        read_sections(&parser, file->root, family_sections);
    return file;
}

const char *rules_files_names(Arena *arena, const RulesFiles *files)
{
    Buffer names = {0};
    FOR_EACH(file, *files)
        if ((*file)->is_architecture || object_get((*file)->root, "detect"))
            buffer_printf(arena, &names, " %s", (*file)->defines);
    return names.items;
}

const RulesFile *rules_files_find(const RulesFiles *files, const char *name)
{
    FOR_EACH(file, *files)
        if ((*file)->defines && !strcmp((*file)->defines, name))
            return *file;
    return NULL;
}

void lineage_add(Arena *arena, const RulesFiles *known, const RulesFile *file, RulesFiles *lineage)
{
    FOR_EACH(earlier, *lineage)
        if (*earlier == file)
            return;
    Parser parser = {.arena = arena, .file = file};
    Object *extends = object_get(file->root, "extends");
    Strings bases = {0};
    if (extends)
        read_texts(&parser, extends, &bases);
    else if (file->is_users)
        PUSH(arena, bases, file->is_architecture ? BASE_ARCHITECTURE : DEFAULT_BASE);
    for (size_t i = bases.count; i-- > 0;) {
        const RulesFile *base = rules_files_find(known, bases.items[i]);
        if (!base || base == file)
            parser_refuse(&parser, extends, "there is no %s \"%s\"; there are:%s",
                          file->is_architecture ? "architecture" : "family", bases.items[i],
                          rules_files_names(arena, known));
        lineage_add(arena, known, base, lineage);
    }
    PUSH(arena, *lineage, file);
}

#include "reshard/family/reader.h"

static Renaming read_renaming(Reader *reader, const Object *json)
{
    const Object *to = read_member(reader, json, "to");
    const Object *without = object_get(json, "without");
    Renaming renaming = {.to = object_is_none(to) ? NULL : read_pattern(reader, to),
                         .without = without ? read_pattern(reader, without) : NULL,
                         .condition = read_expr(reader, object_get(json, "if"))};
    read_patterns(reader, read_member(reader, json, "from"), &renaming.from);
    if (!renaming.from.count)
        reader_refuse(reader, json, "\"from\" needs a pattern");
    return renaming;
}

static bool ends_in_star(const char *pattern)
{
    const char *star = strrchr(pattern, '*');
    return star && !star[1];
}

void read_torch_dist(Reader *reader, Object *value, void *field)
{
    TorchDistNames *names = field;
    read_object(reader, value, "stacks model blanks view");
    FOR_EACH(member, value->members) {
        const char *key = object_text(member->key);
        Renamings *list = !strcmp(key, "stacks")   ? &names->stacks
                          : !strcmp(key, "model")  ? &names->model
                          : !strcmp(key, "blanks") ? &names->blanks
                                                   : &names->view;
        const char *keys = list == &names->model  ? "from to without about"
                           : list == &names->view ? "from to if about"
                                                  : "from to about";
        FOR_EACH(item, read_list(reader, member->value)->items) {
            Renaming renaming = read_renaming(reader, read_object(reader, *item, keys));
            if (renaming.from.count > 1 && list != &names->model)
                reader_refuse(reader, *item, "only under \"model\" may \"from\" have several patterns");
            if (!renaming.to && list != &names->view)
                reader_refuse(reader, *item, "only under \"view\" may \"to\" be null");
            if (list == &names->stacks && (!ends_in_star(renaming.from.items[0]) || list->count == MAX_AXES))
                reader_refuse(reader, *item,
                              "there are at most %d stacks, and the \"from\" of each ends in *", MAX_AXES);
            PUSH(reader->arena, *list, renaming);
        }
    }
}

#include "reshard/model/wrappers.h"

const char *name_unwrapped(Arena *arena, const char *name)
{
    static const char *const wrappers[] = {"_orig_mod.", "_checkpoint_wrapped_module.",
                                           "_fsdp_wrapped_module."};
    for (size_t i = 0; i < COUNT_OF(wrappers); i++)
        for (const char *at; (at = strstr(name, wrappers[i])) && (at == name || at[-1] == '.');)
            name = arena_printf(arena, "%.*s%s", (int)(at - name), name, at + strlen(wrappers[i]));
    return name;
}

static bool starts_with(const char *name, const char *prefix)
{
    return !strncmp(name, prefix, strlen(prefix));
}

bool name_is_of_peft(const char *name)
{
    return strstr(name, "base_model.model.") != NULL;
}

/* A model may have a part that is called `module`, so the prefix counts only if every name has it. */
static bool strip_shared(const char **names, size_t count, const char *prefix)
{
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        if (names[i] && !starts_with(names[i], prefix))
            return false;
        found += names[i] != NULL;
    }
    for (size_t i = 0; i < count; i++)
        names[i] = names[i] ? names[i] + strlen(prefix) : NULL;
    return found > 0;
}

static void strip_prefixes(const char **names, size_t count)
{
    while (strip_shared(names, count, "module.") || strip_shared(names, count, "_forward_module."))
        continue;
}

/* The model is the one attribute that has matrices. The others are the weights of a loss, metrics and the
 * like. */
static void strip_attribute(Arena *arena, const Model *model, const char **names)
{
    const char *attribute = NULL;
    FOR_EACH(entry, model->params) {
        const char *name = names[(*entry)->index];
        const Logical *tensor = (*entry)->value.whole;
        if (!tensor || !tensor->dtype->floating || tensor->shape.axes < 2 ||
            (attribute && starts_with(name, attribute)))
            continue;
        const char *own = arena_printf(arena, "%.*s.", (int)strcspn(name, "."), name);
        if (attribute)
            refuse("%s holds a Lightning module with weights under both `%s` and `%s`, but a Hugging Face "
                   "folder holds one model; save the state_dict() of that one alone",
                   (*entry)->files[0], attribute, own);
        attribute = own;
    }
    for (size_t i = 0; attribute && i < model->params.count; i++)
        names[i] = starts_with(names[i], attribute) ? names[i] + strlen(attribute) : NULL;
}

const char **model_bare_names(Arena *arena, const Model *model)
{
    size_t count = model->params.count;
    const char **names = NEW_ARRAY(arena, const char *, count);
    for (size_t i = 0; i < count; i++)
        names[i] = name_unwrapped(arena, model->params.items[i]->name);
    strip_prefixes(names, count);
    if (object_get(model->evidence.root, "pytorch-lightning_version")) {
        strip_attribute(arena, model, names);
        strip_prefixes(names, count);
    }
    return names;
}

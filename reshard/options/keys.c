#include "reshard/options/keys.h"

#include <string.h>

#include "reshard/options/values.h"

enum { MAX_HEADS = 1 << 20 };

#define NAME_OF_ROW(key, name, store) name,
const char *const key_names[NO_KEY] = {OPTION_TABLE(NAME_OF_ROW)};

OptionKey key_named(const char *name)
{
    if (!strcmp(name, "tp"))
        return KEY_MP;
    OptionKey key = 0;
    while (key < NO_KEY && strcmp(name, key_names[key]) != 0)
        key++;
    return key;
}

#define STORE_IF_ROW(row_key, name, store) \
    if (key == (row_key))                  \
        (store);

void key_set(Arena *arena, Options *options, OptionKey key, const char *text)
{
    const Value *value = &(Value){arena, key_names[key], text};
    if (!*text)
        refuse_option("%s needs a value, as in %s=...", value->key, value->key);
    View *view = &options->view;
    SourceOptions *source = &options->source;
    RuntimeOptions *runtime = &options->runtime;
    OPTION_TABLE(STORE_IF_ROW)
    options->has_view |= key <= LAST_VIEW_KEY;
    options->given |= UINT64_C(1) << key;
}

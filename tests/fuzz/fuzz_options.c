/* The input is tried as a list of options and as the name of a view. */
#include "reshard/options/options.h"
#include "tests/fuzz/harness.h"

static void check_name(const View *view)
{
    char name[VIEW_NAME_SIZE];
    char again[VIEW_NAME_SIZE];
    View parsed;
    Error error;
    view_name(view, name);
    if (!view->mp)
        return; /* a folder's name starts with mp */
    require(view_parse(name, &parsed, &error), "a view's own name is refused");
    view_name(&parsed, again);
    require(!strcmp(name, again), "a view's name stands for another view");
}

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    const char *text = arena_copy(arena, bytes, size);
    View view;
    Error error;
    if (view_parse(text, &view, &error))
        check_name(&view);

    Options options = {0};
    options_parse(arena, &options, text);
    options_finish(&options);
    check_name(&options.view);
}

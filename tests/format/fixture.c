#include "tests/format/fixture.h"

#include "reshard/format/text/json.h"

Arena *arena;

int open_arena(void **state)
{
    (void)state;
    arena = arena_new();
    return !arena;
}

int close_arena(void **state)
{
    (void)state;
    arena_free(arena);
    return 0;
}

Object *json(const char *text)
{
    return json_read(arena, text, strlen(text), "test.json");
}

void assert_refuses(void (*work)(void *), const void *argument, const char *expected)
{
    Error error;
    if (attempt(work, (void *)argument, &error))
        fail_msg("not refused, where \"%s\" was expected", expected);
    if (!strstr(error.message, expected))
        fail_msg("\"%s\" lacks \"%s\"", error.message, expected);
}

Object *doubling(int levels, Object *leaf)
{
    while (levels--) {
        Object *list = object_container(arena, OBJECT_LIST);
        object_append(arena, list, leaf);
        object_append(arena, list, leaf);
        leaf = list;
    }
    return leaf;
}

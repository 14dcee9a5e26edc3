#include "reshard/base/doubts.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "reshard/base/log.h"

enum { DOUBT_SIZE = sizeof(((Error *)0)->message) - 64 };

void doubts_add(Arena *arena, Doubts *doubts, const char *format, ...)
{
    char text[DOUBT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (!strings_contain(doubts, text))
        PUSH(arena, *doubts, arena_strdup(arena, text));
}

bool doubt_raise(bool strict, Error *error, const char *format, ...)
{
    char text[DOUBT_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (strict)
        return error_set(error, EIO, "%s (refused under strict=on)", text);
    log_notice("warning: %s", text);
    return true;
}

void doubts_raise(const Doubts *doubts, bool strict)
{
    /* All are named, so that one attempt shows everything that must be settled. */
    Error error;
    for (size_t i = strict; i < doubts->count; i++)
        doubt_raise(false, &error, "%s", doubts->items[i]);
    if (strict && doubts->count && !doubt_raise(true, &error, "%s", doubts->items[0]))
        refuse_with(&error);
}

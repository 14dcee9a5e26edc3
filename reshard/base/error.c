#include "reshard/base/error.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct Attempt {
    jmp_buf resume;
    Error *error;
    struct Attempt *outer;
} Attempt;

static _Thread_local Attempt *current;

PRINTF_LIKE(4, 0)
static void compose(Error *error, int code, bool describe, const char *format, va_list arguments)
{
    Error fresh = {.code = code};
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    if (describe) {
        char description[128];
        size_t used = strlen(fresh.message);
        snprintf(fresh.message + used, sizeof fresh.message - used, ": %s",
                 strerror_r(code, description, sizeof description));
    }
    *error = fresh;
}

#define COMPOSE(error, code, describe, format)                   \
    do {                                                         \
        va_list arguments;                                       \
        va_start(arguments, format);                             \
        compose((error), (code), (describe), format, arguments); \
        va_end(arguments);                                       \
    } while (0)

bool error_set(Error *error, int code, const char *format, ...)
{
    COMPOSE(error, code, false, format);
    return false;
}

bool error_from_errno(Error *error, const char *format, ...)
{
    COMPOSE(error, errno, true, format);
    return false;
}

bool attempt(void (*work)(void *), void *argument, Error *error)
{
    Attempt frame = {.error = error, .outer = current};
    current = &frame;
    if (setjmp(frame.resume)) {
        current = frame.outer;
        return false;
    }
    work(argument);
    current = frame.outer;
    return true;
}

void refuse_with(const Error *error)
{
    if (!current) {
        fprintf(stderr, "ckptfs: internal error, refused outside an attempt: %s\n", error->message);
        abort();
    }
    *current->error = *error;
    longjmp(current->resume, 1);
}

void refuse(const char *format, ...)
{
    Error error;
    COMPOSE(&error, EIO, false, format);
    refuse_with(&error);
}

void refuse_errno(const char *format, ...)
{
    Error error;
    COMPOSE(&error, errno, true, format);
    refuse_with(&error);
}

void refuse_code(int code, const char *format, ...)
{
    Error error;
    COMPOSE(&error, code, false, format);
    refuse_with(&error);
}

void refuse_out_of_memory(void)
{
    refuse_code(ENOMEM, "out of memory");
}

bool attempt_nested(void (*work)(void *), void *argument, Error *error)
{
    bool done = attempt(work, argument, error);
    if (!done && error->code == ENOMEM)
        refuse_with(error);
    return done;
}

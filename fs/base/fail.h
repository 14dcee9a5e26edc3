/* Failures that an errno describes in full. They carry no message, and so are not logged. */
#pragma once

#include <errno.h>

#include "reshard/base/error.h"

static inline bool fail(Error *error, int code)
{
    error->code = code;
    error->message[0] = '\0';
    return false;
}

/* Whether a system call's result is a success; if not, fails with errno. */
static inline bool succeeded(long result, Error *error)
{
    return result >= 0 || fail(error, errno);
}

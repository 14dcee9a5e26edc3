/* Errors, and the two ways they travel.
 *
 * Planning (parsing, joining, cutting, laying out files) owns nothing outside its arena, so it reports a
 * problem with refuse(), which unwinds to the nearest attempt(). Any function that takes an Arena may refuse.
 *
 * Reading and serving hold locks and descriptors, so they return false and fill in an Error. A function that
 * takes an Error never unwinds.
 */
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(text, first) __attribute__((format(printf, text, first)))

typedef struct {
    int code;           /* the errno that a reader sees */
    char message[2048]; /* the cause and the way out, in one line */
} Error;

/* Fills in `error` and returns false, for `return error_set(...)`. The arguments may point into `error`. */
bool error_set(Error *error, int code, const char *format, ...) PRINTF_LIKE(3, 4);

/* The same with the current errno, whose description is appended after a colon. */
bool error_from_errno(Error *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* Runs `work`. If it refuses, returns false with the reason in `error`. Attempts nest, per thread.
 * Unwinding skips scope-exit cleanup and unlocks nothing: hand resources to arena_defer(). */
bool attempt(void (*work)(void *), void *argument, Error *error);

/* The same within another attempt, to which it passes on a lack of memory: that says nothing of the input. */
bool attempt_nested(void (*work)(void *), void *argument, Error *error);

/* Ends the current attempt: with EIO, with errno and its description, with `code`, or with a ready error. */
_Noreturn void refuse(const char *format, ...) PRINTF_LIKE(1, 2);
_Noreturn void refuse_errno(const char *format, ...) PRINTF_LIKE(1, 2);
_Noreturn void refuse_code(int code, const char *format, ...) PRINTF_LIKE(2, 3);
_Noreturn void refuse_with(const Error *error);
_Noreturn void refuse_out_of_memory(void);

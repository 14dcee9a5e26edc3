/* Messages for people: to stderr, or to syslog once detached. Thread-safe; nothing here refuses.
 * Names in messages come from files, so control characters are written as \xNN.
 */
#pragma once

#include <stddef.h>

#include "reshard/base/error.h"

void log_to_syslog(void);

/* A fact or a warning. The same text is said only once. */
void log_notice(const char *format, ...) PRINTF_LIKE(1, 2);

/* Says the error and remembers it. A repeat of the latest error is dropped. */
void log_error(const Error *error);

/* The latest errors, one a line, oldest first; NULL when memory is short. The caller frees the text. */
char *log_recent_errors(void);

/* Copies `text` into `out`, cut to fit, with control characters and invalid UTF-8 escaped. Returns `out`. */
char *printable(char *out, size_t size, const char *text);

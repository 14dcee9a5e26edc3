/* One line of bytes, rate and time left on stderr, if that is a terminal. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *verb;
    uint64_t total;
    bool shown;
    int64_t start; /* milliseconds, like the next */
    _Atomic int64_t next_draw;
    _Atomic uint64_t done;
} Progress;

void progress_begin(Progress *progress, const char *verb, uint64_t total);
void progress_add(Progress *progress, uint64_t bytes); /* thread-safe */
void progress_end(Progress *progress);                 /* erases the line */

/* "512 B", "1.5 GiB"; use it as size_text(n).text. */
typedef struct {
    char text[16];
} SizeText;

SizeText size_text(uint64_t bytes);

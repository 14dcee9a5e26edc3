/* Short lists of words, written as one string. */
#pragma once

#include <stdbool.h>
#include <string.h>

/* Whether `text` is one of `words`, which spaces separate. */
static inline bool is_among(const char *text, const char *words)
{
    for (size_t size; *(words += strspn(words, " ")); words += size) {
        size = strcspn(words, " ");
        if (size == strlen(text) && !strncmp(words, text, size))
            return true;
    }
    return false;
}

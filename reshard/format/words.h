/* Short lists of words, written as one string. */
#pragma once

#include <stdbool.h>
#include <string.h>

/* Whether `text` is one of `words`, which have a space before and after each. */
static inline bool is_among(const char *text, const char *words)
{
    size_t size = strlen(text);
    for (const char *word = words; !strchr(text, ' ') && (word = strchr(word, ' ')); word++)
        if (!strncmp(word + 1, text, size) && word[size + 1] == ' ')
            return true;
    return false;
}

/* Checking UTF-8. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "reshard/base/error.h"

/* The length of the byte order mark that starts the text, or 0. */
static inline size_t utf8_mark_length(const char *text, size_t size)
{
    return size >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0;
}

/* Refuses what Windows saves as "Unicode": it starts with another mark, or with ASCII and a zero byte. */
static inline void utf8_refuse_wide(const char *text, size_t size, const char *name)
{
    if (size >= 2 && (!memcmp(text, "\xff\xfe", 2) || !memcmp(text, "\xfe\xff", 2) || !text[0] != !text[1]))
        refuse("%s is in UTF-16; save it as UTF-8", name);
}

/* The length of the well-formed character that starts `text`, or 0. A NUL must end `text`. */
static inline size_t utf8_length(const char *text)
{
    const uint8_t *bytes = (const uint8_t *)text;
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc2 || bytes[0] > 0xf4)
        return 0;
    /* The second byte rules out overlong forms, surrogates, and what lies past U+10FFFF. */
    uint8_t least = bytes[0] == 0xe0 ? 0xa0 : bytes[0] == 0xf0 ? 0x90 : 0x80;
    uint8_t most = bytes[0] == 0xed ? 0x9f : bytes[0] == 0xf4 ? 0x8f : 0xbf;
    if (bytes[1] < least || bytes[1] > most)
        return 0;
    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    for (size_t i = 2; i < length; i++)
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
    return length;
}

/* Little-endian numbers of 1 to 8 bytes, at any alignment. */
#pragma once

#include <stdint.h>

#include "reshard/base/arena.h"

static inline uint64_t little_endian(const void *bytes, size_t size)
{
    uint64_t value = 0;
    while (size--)
        value = value << 8 | ((const uint8_t *)bytes)[size];
    return value;
}

static inline void append_little_endian(Arena *arena, Buffer *buffer, uint64_t value, size_t size)
{
    uint8_t bytes[sizeof value];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(value >> 8 * i);
    buffer_append(arena, buffer, bytes, size);
}

#include "reshard/base/arena.h"

#include <malloc.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Under AddressSanitizer every allocation is its own block, so that overruns are caught. */
#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define BLOCK_PER_ALLOCATION
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(BLOCK_PER_ALLOCATION)
enum { FIRST_BLOCK = 0, LARGEST_BLOCK = 0 };
#else
enum { FIRST_BLOCK = 2 << 10, LARGEST_BLOCK = 64 << 10 };
#endif

typedef struct Block {
    struct Block *older;
    uint64_t bytes[];
} Block;

typedef struct Deferred {
    struct Deferred *older;
    void (*release)(void *);
    void *resource;
} Deferred;

struct Arena {
    Block *blocks;
    Deferred *deferred;
    char *free;
    size_t free_size;
    size_t next_size;
    size_t size;
};

Arena *arena_new(void)
{
    Arena *arena = malloc(sizeof *arena);
    if (arena)
        *arena = (Arena){.next_size = FIRST_BLOCK};
    return arena;
}

/* glibc keeps freed blocks that lie below a live one, and another thread's heap cannot reuse them. */
static void return_to_system(size_t freed)
{
    enum { WORTH_RETURNING = 8 << 20 };
    if (freed < WORTH_RETURNING)
        return;
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void arena_clear(Arena *arena)
{
    for (Deferred *call = arena->deferred; call; call = call->older)
        call->release(call->resource);
    for (Block *block = arena->blocks, *older; block; block = older) {
        older = block->older;
        free(block);
    }
    return_to_system(arena->size);
    *arena = (Arena){.next_size = FIRST_BLOCK};
}

void arena_free(Arena *arena)
{
    if (arena)
        arena_clear(arena);
    free(arena);
}

static void free_child(void *child)
{
    arena_free(child);
}

Arena *arena_child(Arena *parent)
{
    Arena *child = arena_new();
    if (!child)
        refuse_out_of_memory();
    arena_defer(parent, free_child, child);
    return child;
}

size_t arena_size(const Arena *arena)
{
    return arena->size;
}

static char *add_block(Arena *arena, size_t size)
{
    Block *block = calloc(1, sizeof *block + size);
    if (!block)
        return NULL;
    block->older = arena->blocks;
    arena->blocks = block;
    arena->size += size;
    return (char *)block->bytes;
}

static void *take(Arena *arena, size_t size)
{
    if (size >= arena->next_size / 4)
        return add_block(arena, size);
    size = roundup(size, sizeof(uint64_t));
    if (!arena->free || size > arena->free_size) {
        char *fresh = add_block(arena, arena->next_size);
        if (!fresh)
            return NULL;
        arena->free = fresh;
        arena->free_size = arena->next_size;
        if (arena->next_size != LARGEST_BLOCK)
            arena->next_size *= 2;
    }
    void *memory = arena->free;
    arena->free += size;
    arena->free_size -= size;
    return memory;
}

void *arena_alloc(Arena *arena, size_t count, size_t size)
{
    size_t total;
    if (__builtin_mul_overflow(count, size, &total) || total > SIZE_MAX / 4)
        refuse_out_of_memory();
    void *memory = take(arena, total);
    if (!memory)
        refuse_out_of_memory();
    return memory;
}

void arena_release(Arena *arena, void *memory, size_t size)
{
    /* Such an allocation has a block to itself, and is worth the search. */
    enum { LARGE = 128 << 10 };
    for (Block **link = &arena->blocks; size >= LARGE && *link; link = &(*link)->older) {
        Block *block = *link;
        if ((void *)block->bytes == memory) {
            *link = block->older;
            arena->size -= size;
            free(block);
            return;
        }
    }
}

void *arena_copy(Arena *arena, const void *bytes, size_t size)
{
    char *copy = arena_alloc(arena, size + 1, 1);
    if (size)
        memcpy(copy, bytes, size);
    return copy;
}

char *arena_strdup(Arena *arena, const char *text)
{
    return arena_copy(arena, text, strlen(text));
}

char *arena_printf(Arena *arena, const char *format, ...)
{
    char short_text[256];
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(short_text, sizeof short_text, format, arguments);
    va_end(arguments);
    if (size < sizeof short_text)
        return arena_copy(arena, short_text, size);

    char *text = arena_alloc(arena, size + 1, 1);
    va_start(arguments, format);
    vsnprintf(text, size + 1, format, arguments);
    va_end(arguments);
    return text;
}

void arena_defer(Arena *arena, void (*release)(void *), void *resource)
{
    Deferred *call = take(arena, sizeof *call);
    if (!call) {
        release(resource);
        refuse_out_of_memory();
    }
    *call = (Deferred){arena->deferred, release, resource};
    arena->deferred = call;
}

void *arena_grow(Arena *arena, void *items, size_t needed, size_t *capacity, size_t size)
{
    if (items && needed <= *capacity)
        return items;
    size_t larger = needed > 2 * *capacity ? needed : 2 * *capacity;
    void *moved = arena_alloc(arena, larger, size);
    if (items)
        memcpy(moved, items, *capacity * size);
    *capacity = larger;
    return moved;
}

/* Adds `size` bytes and a NUL after them; returns where they go. */
static char *extend(Arena *arena, Buffer *buffer, size_t size)
{
    buffer->items = arena_grow(arena, buffer->items, buffer->count + size + 1, &buffer->capacity, 1);
    buffer->count += size;
    buffer->items[buffer->count] = '\0';
    return buffer->items + buffer->count - size;
}

void buffer_append(Arena *arena, Buffer *buffer, const void *bytes, size_t size)
{
    char *end = extend(arena, buffer, size);
    if (size)
        memcpy(end, bytes, size);
}

void buffer_printf(Arena *arena, Buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);

    char *end = extend(arena, buffer, size);
    va_start(arguments, format);
    vsnprintf(end, size + 1, format, arguments);
    va_end(arguments);
}

bool strings_contain(const Strings *strings, const char *text)
{
    FOR_EACH(item, *strings)
        if (!strcmp(*item, text))
            return true;
    return false;
}

Strings strings_copy(Arena *arena, const Strings *strings)
{
    Strings copy = {0};
    RESERVE(arena, copy, strings->count);
    FOR_EACH(item, *strings)
        PUSH(arena, copy, arena_strdup(arena, *item));
    return copy;
}

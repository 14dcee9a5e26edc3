/* Memory that is freed all at once: one arena holds one scan, or one virtual file's plan.
 * An arena belongs to one thread at a time. Allocation refuses (see error.h) rather than return NULL.
 */
#pragma once

#include <stddef.h>

#include "reshard/base/error.h"

typedef struct Arena Arena;

/* Returns NULL when memory is short. */
Arena *arena_new(void);

/* Runs the deferred calls, newest first, then frees everything. Accepts NULL. */
void arena_free(Arena *arena);

/* An arena for scratch work: free it early with arena_clear(), or let it go with `parent`. */
Arena *arena_child(Arena *parent);
void arena_clear(Arena *arena);

/* The bytes it has taken, without those of its children. */
size_t arena_size(const Arena *arena);

/* Zeroed memory for `count` items, aligned to 8 bytes: enough for all but a long double. */
void *arena_alloc(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
#define NEW(arena, type) ((type *)arena_alloc((arena), 1, sizeof(type)))
#define NEW_ARRAY(arena, type, count) ((type *)arena_alloc((arena), (count), sizeof(type)))

/* Frees a large allocation of this arena early. Does nothing for any other. */
void arena_release(Arena *arena, void *memory, size_t size);

/* A copy of `size` bytes, followed by a NUL. */
void *arena_copy(Arena *arena, const void *bytes, size_t size);
char *arena_strdup(Arena *arena, const char *text);
char *arena_printf(Arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);

/* Calls `release(resource)` when the arena is freed, or at once if this call refuses. */
void arena_defer(Arena *arena, void (*release)(void *), void *resource);

/* A growing array in an arena; a zeroed one is empty. Growing moves the items. */
#define VECTOR(type)     \
    struct {             \
        type *items;     \
        size_t count;    \
        size_t capacity; \
    }

/* Makes room for `more` items. An empty vector gets just that much. */
#define RESERVE(arena, vector, more)                                                       \
    ((vector).items = arena_grow((arena), (void *)(vector).items, (vector).count + (more), \
                                 &(vector).capacity, sizeof(__typeof__(*(vector).items))))

#define PUSH(arena, vector, ...)                      \
    do {                                              \
        RESERVE(arena, vector, 1);                    \
        (vector).items[(vector).count] = __VA_ARGS__; \
        (vector).count++;                             \
    } while (0)

/* `item` points to each element in turn. */
#define FOR_EACH(item, vector)                                 \
    for (__typeof__(*(vector).items) *(item) = (vector).items; \
         (item) && (item) < (vector).items + (vector).count; (item)++)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Returns `items`, or a copy with room for `needed` of them and `*capacity` updated. */
void *arena_grow(Arena *arena, void *items, size_t needed, size_t *capacity, size_t size)
    __attribute__((returns_nonnull));

typedef VECTOR(const char *) Strings;
typedef VECTOR(char) Buffer;

bool strings_contain(const Strings *strings, const char *text);
Strings strings_copy(Arena *arena, const Strings *strings); /* the texts too */

/* Both keep a NUL after the buffer's last byte. */
void buffer_append(Arena *arena, Buffer *buffer, const void *bytes, size_t size);
void buffer_printf(Arena *arena, Buffer *buffer, const char *format, ...) PRINTF_LIKE(3, 4);

#include "reshard/recipe/scratch.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

/* Under AddressSanitizer everything overflows into its own block, so that overruns are caught. */
#ifdef __SANITIZE_ADDRESS__
enum { STACK_SIZE = 0 };
#else
enum { STACK_SIZE = 4 << 20 };
#endif
enum { CACHE_LINE = 64 };

typedef struct Overflow {
    struct Overflow *older;
    max_align_t bytes[];
} Overflow;

static _Thread_local char *stack;
static _Thread_local ScratchMark top;
static pthread_key_t stack_owner;
static bool has_owner;

static void create_owner(void)
{
    has_owner = pthread_key_create(&stack_owner, free) == 0;
}

static bool has_stack(void)
{
    static pthread_once_t created = PTHREAD_ONCE_INIT;
    if (stack)
        return true;
    pthread_once(&created, create_owner);
    char *fresh = has_owner ? aligned_alloc(CACHE_LINE, STACK_SIZE) : NULL;
    if (fresh && pthread_setspecific(stack_owner, fresh) == 0)
        stack = fresh;
    else
        free(fresh);
    return stack != NULL;
}

void *scratch_take(size_t size, Error *error)
{
    if (size < STACK_SIZE - top.used && has_stack()) {
        char *memory = stack + top.used;
        top.used += (size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
        return memory;
    }
    Overflow *block = malloc(sizeof *block + size);
    if (!block) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    block->older = top.overflow;
    top.overflow = block;
    return block->bytes;
}

ScratchMark scratch_mark(void)
{
    return top;
}

void scratch_release(const ScratchMark *mark)
{
    while (top.overflow != mark->overflow) {
        Overflow *block = top.overflow;
        top.overflow = block->older;
        free(block);
    }
    top.used = mark->used;
}

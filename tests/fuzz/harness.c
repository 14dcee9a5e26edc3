#include "tests/fuzz/harness.h"

#include <stdio.h>
#include <stdlib.h>

#include "reshard/format/pickle/pickle.h"
#include "tests/faults/view_digest.h"

typedef struct {
    Arena *arena;
    const char *bytes;
    size_t size;
} Run;

static bool input_accepted;

void accepted(void)
{
    input_accepted = true;
}

void require(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "finding: %s\n", what);
    abort();
}

static void remove_folder(void *folder)
{
    remove_tree(folder);
}

/* A level down, so that what the engine looks for above a checkpoint is not there either. */
const char *scratch_folder(Arena *arena)
{
    char *outer = arena_strdup(arena, "/dev/shm/ckptfs-fuzz-XXXXXX");
    require(mkdtemp(outer), "cannot make a folder");
    arena_defer(arena, remove_folder, outer);
    const char *inner = arena_printf(arena, "%s/input", outer);
    require(mkdir(inner, 0700) == 0, "cannot make a folder");
    return inner;
}

static bool touch_storage(void *context, Object *object, const char *path)
{
    (void)context;
    (void)path;
    char byte;
    if (object->kind == OBJECT_STORAGE && recipe_size(object->data)) {
        recipe_fetch(object->data, 0, 1, &byte);
        recipe_fetch(object->data, recipe_size(object->data) - 1, 1, &byte);
    }
    return true;
}

void check_graph(Arena *arena, Graph graph)
{
    object_walk(arena, graph.root, touch_storage, NULL);
    Buffer first = pickle_write(arena, graph).bytes;
    accepted();
    require(object_equal(graph.root, object_clone(arena, graph.root, NULL)), "a clone differs");
    Graph again = torch_read(arena, torch_write(arena, graph, false), "the rewritten file");
    Buffer second = pickle_write(arena, again).bytes;
    require(first.count == second.count && !memcmp(first.items, second.items, first.count),
            "the pickle changes when it is read back and written again");
}

static void run_target(void *argument)
{
    const Run *run = argument;
    fuzz(run->arena, run->bytes, run->size);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    Run run = {arena_new(), (const char *)bytes, size};
    Error error;
    input_accepted = false;
    if (!attempt(run_target, &run, &error))
        require(!input_accepted || strstr(error.message, "the limit") ||
                    strstr(error.message, "its CRC-32 is"),
                error.message);
    arena_free(run.arena);
    return 0;
}

/* Reads a torch.save or safetensors file and writes it again, for Python to judge:
 *
 *   format_rewrite SOURCE TARGET [crc=off]
 *
 * It lists what it took for tensors. Runs of zeros become holes, so that a huge sparse file stays cheap.
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/param.h>
#include <unistd.h>

#include "reshard/format/safetensors.h"
#include "reshard/format/torch.h"

enum { CHUNK = 1 << 20 };

typedef struct {
    Arena *arena;
    const char *source;
    const char *target;
    bool crc;
} Job;

static bool list_tensor(void *arena, Object *object, const char *path)
{
    const Tensor *tensor = object_as_tensor(object);
    if (tensor)
        printf("%s: %s %s\n", path, tensor->dtype->name, shape_text(arena, tensor->shape));
    else if (object_is_exotic_tensor(object))
        printf("%s: exotic\n", path);
    return !tensor && !object_is_exotic_tensor(object);
}

static const Recipe *plan(const Job *job)
{
    Arena *arena = job->arena;
    const Recipe *file = recipe_source(arena, source_open(arena, job->source, job->source));
    const char *suffix = strrchr(job->source, '.');
    bool safetensors = suffix && !strcmp(suffix, ".safetensors");
    Graph graph = safetensors ? (Graph){.root = safetensors_read(arena, file, job->source)}
                              : torch_read(arena, file, job->source);
    object_walk(arena, graph.root, list_tensor, arena);
    graph.root = object_clone(arena, graph.root, NULL);
    return safetensors ? safetensors_write(arena, graph.root, WIDER_TYPES_FIRST)
                       : torch_write(arena, graph, job->crc);
}

static void rewrite(void *argument)
{
    static char chunk[CHUNK];
    const Job *job = argument;
    const Recipe *recipe = plan(job);
    uint64_t size = recipe_size(recipe);
    int target = open(job->target, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (target < 0 || ftruncate(target, (off_t)size) != 0)
        refuse_errno("cannot create %s", job->target);
    for (uint64_t offset = 0; offset < size; offset += CHUNK) {
        size_t length = MIN(CHUNK, size - offset);
        recipe_fetch(recipe, offset, length, chunk);
        bool zeros = !chunk[0] && !memcmp(chunk, chunk + 1, length - 1);
        if (!zeros && pwrite(target, chunk, length, (off_t)offset) != (ssize_t)length)
            refuse_errno("cannot write %s", job->target);
    }
    close(target);
}

int main(int count, char **arguments)
{
    if (count < 3 || count > 4 || (count == 4 && strcmp(arguments[3], "crc=off") != 0)) {
        fputs("usage: format_rewrite SOURCE TARGET [crc=off]\n", stderr);
        return 2;
    }
    Job job = {arena_new(), arguments[1], arguments[2], .crc = count == 3};
    Error error = {.message = "out of memory"};
    bool done = job.arena && attempt(rewrite, &job, &error);
    if (!done)
        fprintf(stderr, "%s\n", error.message);
    arena_free(job.arena);
    return !done;
}

/* Reads a JSON or YAML document from standard input, for Python to judge:
 *
 *   format_text json|yaml        prints its values as JSON
 *   format_text yaml CHANGES     prints it with the members of that JSON object set
 */
#include <stdio.h>

#include "reshard/format/text/json.h"
#include "reshard/format/text/yaml.h"

typedef struct {
    Arena *arena;
    const char *format;
    const char *changes;
} Job;

static void run(void *argument)
{
    const Job *job = argument;
    Arena *arena = job->arena;
    Buffer input = {0};
    char chunk[4096];
    do
        buffer_append(arena, &input, chunk, fread(chunk, 1, sizeof chunk, stdin));
    while (!feof(stdin) && !ferror(stdin));

    if (!strcmp(job->format, "json")) {
        fputs(json_write(arena, json_read(arena, input.items, input.count, "input")), stdout);
        return;
    }
    Yaml yaml = yaml_read(arena, input.items, input.count, "input");
    const Object *changes =
        job->changes ? json_read(arena, job->changes, strlen(job->changes), "CHANGES") : NULL;
    fputs(changes ? yaml_edit(arena, &yaml, changes).items : json_write(arena, yaml.root), stdout);
}

int main(int count, char **arguments)
{
    if (count < 2 || count > 3) {
        fputs("usage: format_text json|yaml [CHANGES]\n", stderr);
        return 2;
    }
    Job job = {arena_new(), arguments[1], arguments[2]};
    Error error = {.message = "out of memory"};
    bool done = job.arena && attempt(run, &job, &error);
    if (!done)
        fprintf(stderr, "%s\n", error.message);
    arena_free(job.arena);
    return !done;
}

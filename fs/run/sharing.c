#include "fs/run/sharing.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "reshard/base/map.h"
#include "reshard/recipe/recipe.h"

enum { MOST_HASHED = 16 << 20 }; /* far more than a rules file may have */

typedef struct {
    Arena *arena;
    Buffer text;
} Terms;

static void add_text(Terms *terms, const char *text)
{
    buffer_printf(terms->arena, &terms->text, "%s\n", text ? text : "");
}

/* The daemon keeps its binary and its namespace in use, so their numbers do not pass to others. */
static void add_file(Terms *terms, const char *path)
{
    struct stat file = {0};
    stat(path, &file);
    buffer_printf(terms->arena, &terms->text, "%ju %ju\n", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
}

/* The daemon is killed with the Slurm step that started it, and TMPDIR may be shared between hosts. */
static void add_surroundings(Terms *terms)
{
    struct utsname host = {0};
    uname(&host);
    add_text(terms, host.nodename);
    add_text(terms, getenv("SLURM_JOB_ID"));
    add_text(terms, getenv("SLURM_STEP_ID"));
    add_file(terms, "/proc/self/ns/mnt");
    add_file(terms, "/proc/self/exe");
}

static void add_source(Terms *terms, const char *typed)
{
    char source[PATH_MAX];
    char here[PATH_MAX] = "";
    struct stat status;
    if (!realpath(typed, source) || stat(source, &status))
        refuse_errno("cannot open %s", typed);
    /* A descriptor's paths may start at the working folder. */
    if (!S_ISDIR(status.st_mode) && !getcwd(here, sizeof here))
        refuse_errno("cannot find the working folder");
    add_text(terms, source);
    add_text(terms, here);
    add_file(terms, source);
}

/* A mount follows its source and config=, but reads its rules once. */
static void add_rules(Terms *terms, const char *rules)
{
    Arena *scratch = arena_child(terms->arena);
    const Recipe *file = recipe_source(scratch, source_open(scratch, rules, rules));
    size_t size = MIN(recipe_size(file), MOST_HASHED);
    uint64_t content = hash_bytes(recipe_load(scratch, recipe_slice(scratch, file, 0, size)), size);
    arena_clear(scratch);
    buffer_printf(terms->arena, &terms->text, "%" PRIx64 "\n", content);
}

const char *sharing_terms(const Call *call)
{
    const Options *options = &call->options;
    Terms terms = {.arena = call->arena};
    add_surroundings(&terms);
    add_source(&terms, call->operands.items[0]);
    if (options->source.rules)
        add_rules(&terms, options->source.rules);
    /* As typed, these may be relative to the working folder. */
    const char *paths[] = {options->source.rules, options->source.config, options->save,
                           options->runtime.cache_dir};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        add_text(&terms, paths[i]);
    FOR_EACH(list, call->lists)
        add_text(&terms, *list);
    return terms.text.items;
}

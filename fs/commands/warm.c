#include <stdio.h>
#include <stdlib.h>

#include "fs/base/scope.h"
#include "fs/cli/progress.h"
#include "fs/cli/ranks.h"
#include "fs/cli/setup.h"
#include "fs/cli/sweep.h"
#include "fs/commands/commands.h"
#include "reshard/cache/sync.h"

static const char help[] =
    "Example:\n"
    "  ckptfs warm checkpoints/ -o mp=4,dtype=bf16\n"
    "\n"
    "It reads every tag in the view, and returns when the results are on disk; give a tag's folder for that\n"
    "tag alone. Under torchrun, mpirun or srun the processes divide the files among them.\n"
    "\n"
    "  -a, --alone          take every file, even under a launcher\n"
    "  -o, --options LIST   the view, and other options as for 'ckptfs mount --help'\n";

static bool discard(void *context, const struct iovec *pieces, int count, Error *error)
{
    (void)context, (void)pieces, (void)count, (void)error;
    return true;
}

static bool read_range(void *runtime, const Visit *visit, uint64_t offset, size_t size, Error *error)
{
    return recipe_read(runtime, &visit->entry->content, offset, size, discard, NULL, error);
}

/* To a mount the cache is only a help, so storing reports no failure. Reading back finds a folder that is
 * unusable, full or too small alike. */
static bool check_range(void *runtime, const Visit *visit, uint64_t offset, size_t size, Error *error)
{
    uint64_t misses = stats.cache_misses;
    return read_range(runtime, visit, offset, size, error) &&
           (stats.cache_misses == misses ||
            error_set(
                error, ENOSPC,
                "the cache did not keep all of this view; raise cache_max=, choose another cache_dir=, or "
                "warm one tag at a time"));
}

typedef struct {
    const char *source;
    const Options *options;
    Ranks ranks;
    bool is_warm;       /* after the first pass, which has checked the source's records */
    bool is_remembered; /* whether a later process will recognize the source */
    size_t files;
    uint64_t bytes, cache_bytes;
} Warming;

static bool sweep_own_files(Warming *warming, Walk *walk, Runtime *runtime, const Visitor *visitor,
                            Error *error)
{
    const Item **files = calloc(walk->items.count, sizeof *files);
    if (!files)
        return error_set(error, ENOMEM, "out of memory");
    warming->files = warming->bytes = 0;
    FOR_EACH(item, walk->items) {
        if (!S_ISDIR(item->stat.st_mode) && item->rank == warming->ranks.rank) {
            files[warming->files++] = item;
            warming->bytes += (uint64_t)item->stat.st_size;
        }
    }
    bool done = (warming->is_warm ? sweep_files_again : sweep_files)(walk, files, warming->files, visitor,
                                                                     runtime, error);
    free(files);
    return done;
}

/* Each pass has an engine of its own, so that the second knows only what a later mount would. */
static bool pass(Warming *warming, const Visitor *visitor, Error *error)
{
    SCOPED(setup) Setup setup = {0};
    SCOPED(walk) Walk walk = {0};
    if (!setup_open(&setup, warming->source, warming->options, error) ||
        !setup_start(&setup, warming->options, error))
        return false;
    if (!*setup.cache)
        return error_set(error, ENOENT, "there is no folder for the cache; name one with cache_dir=");
    if (!walk_view(&walk, setup.engine, &warming->options->view, error) ||
        !ranks_divide(&walk, warming->ranks.size, error) ||
        !sweep_own_files(warming, &walk, setup.runtime, visitor, error))
        return false;
    runtime_flush(setup.runtime);
    warming->is_warm = true;
    warming->is_remembered = setup.source_is_recognized;
    warming->cache_bytes = runtime_cache_bytes(setup.runtime);
    return cache_sync(setup.cache, error);
}

static int run_warm(Call *call)
{
    Options *options = &call->options;
    if (options->runtime.cache == CACHE_OFF)
        return command_wrong_call(call->command, "cache=off leaves nothing to warm");
    Error error;
    Ranks ranks = {0, 1};
    if (!call->flag['a'] && !ranks_from_environment(&ranks, &error))
        return command_wrong_call(call->command, "%s", error.message);
    options->runtime.warming = true;
    Warming warming = {call->operands.items[0], options, .ranks = ranks};
    if (!pass(&warming, &(Visitor){.verb = "warmed", .range = read_range}, &error) ||
        (warming.is_remembered &&
         !pass(&warming, &(Visitor){.verb = "checked", .range = check_range}, &error)))
        return command_refuse(&error);
    printf("warmed %zu files, %s; the cache holds %s\n", warming.files, size_text(warming.bytes).text,
           size_text(warming.cache_bytes).text);
    return 0;
}

const Command warm_command = {
    .name = "warm",
    .usage = "warm SRC [--alone] [-o OPTIONS]",
    .summary = "Fill the cache with a view of the checkpoint SRC.",
    .help = help,
    .min_operands = 1,
    .max_operands = 1,
    .flags = {{"alone", no_argument, NULL, 'a'}},
    .run = run_warm,
};

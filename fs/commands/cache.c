#include "reshard/cache/cache.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "fs/cli/progress.h"
#include "fs/commands/commands.h"

static const char help[] =
    "Example:\n"
    "  ckptfs cache\n"
    "  ckptfs cache prune -o cache_max=20G\n"
    "\n"
    "prune removes the least recently used files until the rest fit cache_max; clear removes all. Both are\n"
    "safe while mounts run, and touch only the cache's own files.\n"
    "\n"
    "  -o, --options LIST   cache_dir=DIR, cache_max=SIZE\n";

static bool act(Cache *cache, const char *action, const char *folder, Error *error)
{
    CacheUsage before;
    if (!cache_usage(cache, &before, error))
        return false;
    CacheUsage usage = before;
    bool removes = strcmp(action, "show") != 0;
    if (removes && !(cache_prune(cache, strcmp(action, "clear") ? before.limit : 0, error) &&
                     cache_usage(cache, &usage, error)))
        return false;
    printf("folder   %s\nfiles    %" PRIu64 "\nsize     %s\n", folder, usage.files,
           size_text(usage.bytes).text);
    printf("limit    %s\n", usage.limit ? size_text(usage.limit).text : "a tenth of the disk");
    if (removes)
        printf("removed  %s\n", size_text(before.bytes > usage.bytes ? before.bytes - usage.bytes : 0).text);
    return true;
}

static int run_cache(Call *call)
{
    const char *action = call->operands.count ? call->operands.items[0] : "show";
    if (strcmp(action, "show") != 0 && strcmp(action, "prune") != 0 && strcmp(action, "clear") != 0)
        return command_wrong_call(call->command,
                                  "'%s' is not show, prune or clear; name a folder with cache_dir=", action);
    const RuntimeOptions *options = &call->options.runtime;
    char usual[PATH_MAX];
    Error error;
    if (!options->cache_dir && !cache_default_folder(usual, &error))
        return command_refuse(&error);
    const char *folder = options->cache_dir ? options->cache_dir : usual;
    Cache *cache = cache_open(folder, options->cache_max, &error);
    bool done = cache && act(cache, action, folder, &error);
    cache_close(cache);
    return done ? 0 : command_refuse(&error);
}

const Command cache_command = {
    .name = "cache",
    .usage = "cache [show|prune|clear] [-o OPTIONS]",
    .summary = "Show, prune or clear the cache.",
    .help = help,
    .max_operands = 1,
    .run = run_cache,
};

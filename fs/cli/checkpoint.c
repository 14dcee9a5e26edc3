#include "fs/cli/checkpoint.h"

#include <errno.h>
#include <string.h>
#include <sys/resource.h>

#include "fs/base/path.h"

/* A scan holds every shard of its tag open, and a large run has thousands. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit))
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

bool checkpoint_open(Checkpoint *checkpoint, const char *source, const Options *options, Error *error)
{
    raise_descriptor_limit();
    checkpoint->engine = engine_open(source, options, error);
    if (!checkpoint->engine)
        return false;
    /* A cache folder that cannot be reached only costs time. */
    char cache[PATH_MAX];
    if (!options->runtime.cache_dir || !path_resolve(cache, options->runtime.cache_dir, error))
        return true;
    return checkpoint_set_aside(checkpoint, cache, "the cache folder", error);
}

bool checkpoint_set_aside(Checkpoint *checkpoint, const char *path, const char *role, Error *error)
{
    char root[PATH_MAX];
    if (!path_resolve(root, engine_root(checkpoint->engine), error))
        return false;
    if (!strcmp(path, root))
        return error_set(error, EINVAL, "%s is the source itself, %s; choose another folder", role, root);
    return !path_within(path, root) || engine_exclude(checkpoint->engine, path, error);
}

bool checkpoint_start(Checkpoint *checkpoint, const Options *options, Error *error)
{
    if (!engine_check(checkpoint->engine, options->has_view ? &options->view : NULL, error))
        return false;
    checkpoint->runtime = runtime_open(&options->runtime, error);
    return checkpoint->runtime != NULL;
}

void drop_checkpoint(Checkpoint *checkpoint)
{
    if (checkpoint->runtime)
        runtime_close(checkpoint->runtime);
    if (checkpoint->engine)
        engine_close(checkpoint->engine);
    *checkpoint = (Checkpoint){0};
}

#include "fs/cli/setup.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>

#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "reshard/base/log.h"
#include "reshard/cache/cache.h"
#include "reshard/cache/identity.h"

/* A scan holds every shard of its tag open, and a large run has thousands. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit))
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static bool find_cache(char out[PATH_MAX], const RuntimeOptions *options, Error *error)
{
    char usual[PATH_MAX];
    return (options->cache_dir || cache_default_folder(usual, error)) &&
           pathname_resolve(out, options->cache_dir ? options->cache_dir : usual, error);
}

bool setup_open(Setup *setup, const char *source, const Options *options, Error *error)
{
    raise_descriptor_limit();
    setup->engine = engine_open(source, options, error);
    if (!setup->engine)
        return false;
    /* A cache folder that cannot be found only costs time. */
    if (find_cache(setup->cache, &options->runtime, error))
        return setup_exclude(setup, setup->cache, "the cache folder", error);
    setup->cache[0] = '\0';
    return true;
}

bool setup_exclude(Setup *setup, const char *path, const char *role, Error *error)
{
    char root[PATH_MAX];
    if (!pathname_resolve(root, engine_root(setup->engine), error))
        return false;
    if (!strcmp(path, root))
        return error_set(error, EINVAL, "%s is the source itself, %s; choose another folder", role, root);
    return !pathname_within(path, root) || engine_exclude(setup->engine, path, error);
}

static bool is_recognized(const char *folder)
{
    SCOPED(fd) int fd = open(folder, O_PATH | O_CLOEXEC);
    struct stat status;
    return fd >= 0 && !fstat(fd, &status) && identity_of(fd, folder, &status).is_lasting;
}

/* Only those who count on a later mount finding the cache filled are told. */
static void check_recognition(Setup *setup, const RuntimeOptions *options)
{
    const char *root = engine_root(setup->engine);
    setup->source_is_recognized = is_recognized(root);
    if (!setup->source_is_recognized && (options->warming || options->cache == CACHE_ALL))
        log_notice(
            "%s is on a file system whose stat data does not identify a file, such as FUSE, so a later "
            "mount will not find what is cached now; keep one mount running, or use `ckptfs export`",
            root);
}

bool setup_start(Setup *setup, const Options *options, Error *error)
{
    check_recognition(setup, &options->runtime);
    if (!engine_check(setup->engine, options->has_view ? &options->view : NULL, error))
        return false;
    setup->runtime = runtime_open(&options->runtime, error);
    return setup->runtime != NULL;
}

void drop_setup(Setup *setup)
{
    if (setup->runtime)
        runtime_close(setup->runtime);
    if (setup->engine)
        engine_close(setup->engine);
    *setup = (Setup){0};
}

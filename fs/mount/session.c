#include "fs/mount/session.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "fs/base/fusermount.h"
#include "fs/base/pathname.h"
#include "fs/cli/setup.h"
#include "fs/mount/operations.h"
#include "fs/mount/point.h"
#include "fs/mount/statx.h"
#include "fs/mount/tidier.h"
#include "reshard/base/address_space.h"

enum {
    USUAL_THREADS = 16,
    MOST_THREADS = 64,
    THREAD_SPACE =
        32 << 20, /* a thread's stack, scratch memory and buffers, and as much again for the heap */
};

struct Session {
    Setup setup;
    Mount mount;
    Handles handles;
    struct fuse_session *fuse;
    unsigned threads;
    bool handles_signals;
};

static bool serves_others(const Options *options)
{
    return !geteuid() || strings_contain(&options->mount, "allow_other") ||
           strings_contain(&options->mount, "allow_root");
}

static bool is_for_libfuse(const char *option)
{
    static const char *const passed[] = {"ro",
                                         "rw",
                                         "exec",
                                         "noexec",
                                         "sync",
                                         "async",
                                         "dirsync",
                                         "noatime",
                                         "allow_root",
                                         "auto_unmount",
                                         "default_permissions"};
    for (size_t i = 0; i < COUNT_OF(passed); i++)
        if (!strcmp(option, passed[i]))
            return true;
    return strstr(option, "context=") == option || strstr(option, "fscontext=") == option;
}

/* Of two options that contradict each other the later wins, so what users may not change comes last. */
static bool list_fuse_options(char **list, const char *source, const Options *options)
{
    int failed = 0;
    FOR_EACH(typed, options->mount)
        if (is_for_libfuse(*typed))
            failed |= fuse_opt_add_opt_escaped(list, *typed);
    if (serves_others(options)) {
        failed |= fuse_opt_add_opt(list, strings_contain(&options->mount, "allow_root") ? "allow_root"
                                                                                        : "allow_other");
        failed |= fuse_opt_add_opt(list, "default_permissions");
    }
    if (!options->save)
        failed |= fuse_opt_add_opt(list, "ro");
    char name[sizeof "fsname=" + PATH_MAX];
    snprintf(name, sizeof name, "fsname=%s", source);
    failed |= fuse_opt_add_opt_escaped(list, name);
    failed |= fuse_opt_add_opt(list, "subtype=ckptfs,nosuid,nodev");
    return !failed;
}

static bool attach(Session *session, const char *source, const char *point, Error *error)
{
    const Options *options = session->mount.options;
    char *list = NULL;
    if (list_fuse_options(&list, source, options)) {
        struct fuse_args arguments = FUSE_ARGS_INIT(3, ((char *[]){"ckptfs", "-o", list, NULL}));
        struct fuse_lowlevel_ops operations = {0};
        add_name_operations(&operations);
        add_xattr_operations(&operations);
        add_read_operations(&operations);
        add_head_start_operations(&operations);
        if (options->save)
            add_write_operations(&operations);
        session->fuse = fuse_session_new(&arguments, &operations, sizeof operations, &session->mount);
        fuse_opt_free_args(&arguments);
    }
    free(list);
    session->handles_signals = session->fuse && !fuse_set_signal_handlers(session->fuse);
    if (!session->handles_signals)
        return error_set(error, EINVAL, "cannot set up a FUSE session");
    if (fuse_session_mount(session->fuse, point))
        return point_explain_failure(point, serves_others(options), error);
    return statx_decline(session->fuse) || error_set(error, ENOMEM, "out of memory");
}

/* The daemon would wait for itself if a path that it opens led through its own mount. */
static bool check_reachable(const char *path, const char *role, const char *point, Error *error)
{
    char resolved[PATH_MAX];
    if (!path || !pathname_resolve(resolved, path, error) || !pathname_within(resolved, point))
        return true;
    return error_set(error, EINVAL, "a mount on %s would cover %s, %s; choose another mount point", point,
                     role, resolved);
}

static bool resolve_save(Session *session, char save[PATH_MAX], Error *error)
{
    const char *root = engine_root(session->setup.engine);
    if (!pathname_resolve(save, session->mount.options->save, error) ||
        !setup_exclude(&session->setup, save, "the save folder", error))
        return false;
    return !pathname_within(root, save) ||
           error_set(error, EINVAL, "save=%s holds the source, which is never written; choose another folder",
                     save);
}

static bool prepare(Session *session, const char *source, const char *point, Error *error)
{
    Setup *setup = &session->setup;
    Mount *mount = &session->mount;
    const Options *options = mount->options;
    char save[PATH_MAX];
    if (!setup_open(setup, source, options, error) ||
        !check_reachable(engine_root(setup->engine), "the source", point, error) ||
        !check_reachable(*setup->cache ? setup->cache : NULL, "the cache folder", point, error) ||
        !check_reachable(options->save, "the save folder", point, error) ||
        !setup_exclude(setup, point, "the mount point", error) ||
        (options->save && !resolve_save(session, save, error)) ||
        !engine_locate(setup->engine, point, !options->has_view, error) ||
        !setup_start(setup, options, error))
        return false;

    mount->engine = setup->engine;
    mount->runtime = setup->runtime;
    if (options->save) {
        mount->overlay = overlay_open(save, mount->engine, mount->runtime, &options->view, error);
        if (!mount->overlay)
            return false;
        umask(0); /* the kernel has already applied each caller's own */
    }
    mount->nodes = nodes_new(options->has_view ? &options->view : NULL);
    return mount->nodes || error_set(error, ENOMEM, "out of memory");
}

/* More threads than cores, so that readers who wait for storage do not hold up the others. But libfuse ends
 * the mount if one of them gets no buffer, so they must all fit the address space. */
static bool count_threads(Session *session, Error *error)
{
    unsigned wanted = MIN(MAX(2 * sysconf(_SC_NPROCESSORS_ONLN), USUAL_THREADS), MOST_THREADS);
    session->threads = (unsigned)MIN(wanted, address_space_left() / THREAD_SPACE);
    return session->threads > 0 ||
           error_set(error, ENOMEM, "there is no room for a thread to serve the mount");
}

Session *session_open(const char *source, const char *point, const Options *options, Error *error)
{
    Session *session = calloc(1, sizeof *session);
    if (!session) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    session->handles = (Handles){.lock = PTHREAD_MUTEX_INITIALIZER, .loads.lock = PTHREAD_MUTEX_INITIALIZER};
    session->mount = (Mount){.options = options, .handles = &session->handles};
    fusermount_make_reachable(); /* before any thread starts */
    char name[PATH_MAX];
    if (prepare(session, source, point, error) && count_threads(session, error) &&
        pathname_resolve(name, source, error) && attach(session, name, point, error))
        return session;
    session_close(session);
    return NULL;
}

static int run_threads(struct fuse_session *fuse, unsigned threads)
{
#if FUSE_USE_VERSION >= 312
    struct fuse_loop_config *config = fuse_loop_cfg_create();
    if (!config)
        return -ENOMEM;
    fuse_loop_cfg_set_max_threads(config, threads);
    int result = fuse_session_loop_mt(fuse, config);
    fuse_loop_cfg_destroy(config);
    return result;
#else
    return fuse_session_loop_mt(fuse, &(struct fuse_loop_config){.max_idle_threads = threads});
#endif
}

bool session_serve(Session *session, Error *error)
{
    Tidier tidier;
    tidier_start(&tidier, session->setup.engine);
    int result = run_threads(session->fuse, session->threads); /* a signal's number, or a negated errno */
    tidier_stop(&tidier);
    errno = -result;
    /* A thread that is taking a request as the mount ends may get this, where the others get ENODEV. */
    return result >= 0 || errno == ECONNABORTED ||
           error_from_errno(error, "lost the connection to /dev/fuse");
}

void session_close(Session *session)
{
    if (session->handles_signals) {
        fuse_session_unmount(session->fuse);
        fuse_remove_signal_handlers(session->fuse);
    }
    if (session->fuse)
        fuse_session_destroy(session->fuse);
    handles_close_all(&session->handles);
    nodes_free(session->mount.nodes);
    overlay_close(session->mount.overlay);
    drop_setup(&session->setup);
    free(session);
}

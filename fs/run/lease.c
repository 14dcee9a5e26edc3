#include "fs/run/lease.h"

#include <fcntl.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#include "fs/base/fusermount.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/base/thread.h"
#include "fs/run/cores.h"
#include "reshard/base/map.h"

enum { GATE, USERS, DAEMON };

static bool lock_byte(const Lease *lease, off_t byte, short type)
{
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    return !TEMP_FAILURE_RETRY(fcntl(lease->lock, F_OFD_SETLKW, &lock));
}

static bool has_users(const Lease *lease)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = USERS, .l_len = 1};
    return fcntl(lease->lock, F_OFD_GETLK, &lock) || lock.l_type == F_RDLCK;
}

/* The last user removes the file, while others may be waiting at its gate. */
static bool is_current(const Lease *lease)
{
    struct stat held;
    struct stat named;
    return !fstat(lease->lock, &held) && !lstat(lease->lock_path, &named) && held.st_ino == named.st_ino;
}

static bool unmount(const char *point, bool lazily)
{
    if (!umount2(point, lazily ? MNT_DETACH : 0))
        return true;
    if (errno != EPERM)
        return false;
    char *words[] = {(char *)fusermount_name(), lazily ? "-uqz" : "-uq", "--", (char *)point, NULL};
    pid_t child;
    int status;
    return !posix_spawnp(&child, words[0], NULL, NULL, words, environ) &&
           TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && !status;
}

/* ---- Beginning ---- */

static bool make_private_folder(char folder[PATH_MAX], Error *error)
{
    const char *temporary = getenv("TMPDIR");
    char above[PATH_MAX];
    char name[NAME_MAX];
    snprintf(name, sizeof name, "ckptfs-%u", geteuid());
    if (!pathname_resolve(above, temporary && *temporary ? temporary : "/tmp", error) ||
        !pathname_join(folder, above, name, error))
        return false;
    struct stat status;
    if ((mkdir(folder, 0700) && errno != EEXIST) || lstat(folder, &status))
        return error_from_errno(error, "cannot make %s (TMPDIR chooses its place)", folder);
    return (S_ISDIR(status.st_mode) && status.st_uid == geteuid() && !(status.st_mode & 077)) ||
           error_set(error, EACCES, "%s is not a folder that only you can enter; remove it, or set TMPDIR",
                     folder);
}

static bool name_files(Lease *lease, const char *identity, Error *error)
{
    char folder[PATH_MAX];
    char key[NAME_MAX];
    char lock[NAME_MAX];
    uint64_t hash = hash_bytes(identity, strlen(identity));
    snprintf(key, sizeof key, "%016" PRIx64, hash);
    snprintf(lock, sizeof lock, "%016" PRIx64 ".lock", hash);
    return make_private_folder(folder, error) && pathname_join(lease->point, folder, key, error) &&
           pathname_join(lease->lock_path, folder, lock, error);
}

static bool pass_gate(Lease *lease, Error *error)
{
    do {
        drop_fd(&lease->lock);
        lease->lock = open(lease->lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (lease->lock < 0 || !lock_byte(lease, GATE, F_WRLCK))
            return error_from_errno(error, "cannot lock %s (TMPDIR chooses its place)", lease->lock_path);
    } while (!is_current(lease));
    return lock_byte(lease, USERS, F_RDLCK) || error_from_errno(error, "cannot lock %s", lease->lock_path);
}

/* Clears away a mount whose daemon was killed. */
static bool is_served(const Lease *lease)
{
    struct statfs system;
    if (statfs(lease->point, &system) && errno != ENOENT)
        unmount(lease->point, true);
    char above[PATH_MAX];
    struct stat point;
    struct stat parent;
    return !stat(lease->point, &point) && !stat(pathname_parent(above, lease->point), &parent) &&
           point.st_dev != parent.st_dev;
}

/* 0 if it is not known, as from another pid namespace. */
static pid_t daemon_of(const Lease *lease)
{
    struct flock lock = {.l_type = F_RDLCK, .l_start = DAEMON, .l_len = 1};
    return !fcntl(lease->lock, F_GETLK, &lock) && lock.l_type == F_WRLCK && lock.l_pid > 0 ? lock.l_pid : 0;
}

bool lease_begin(Lease *lease, const char *identity, bool *must_mount, Error *error)
{
    lease->lock = -1;
    if (!name_files(lease, identity, error) || !pass_gate(lease, error))
        return false;
    *must_mount = !is_served(lease);
    if (*must_mount)
        return !mkdir(lease->point, 0700) || errno == EEXIST ||
               error_from_errno(error, "cannot make %s", lease->point);
    pid_t daemon = daemon_of(lease);
    if (daemon)
        cores_lend(daemon);
    lease_admit(lease);
    return true;
}

void lease_admit(const Lease *lease)
{
    lock_byte(lease, GATE, F_UNLCK);
}

/* ---- Ending ---- */

typedef enum { IN_USE, DETACHED, UNMOUNTED } Outcome;

static Outcome unmount_if_unused(const Lease *lease)
{
    lock_byte(lease, GATE, F_WRLCK);
    lock_byte(lease, USERS, F_UNLCK);
    Outcome outcome = !is_current(lease) ? DETACHED : has_users(lease) ? IN_USE : UNMOUNTED;
    if (outcome == UNMOUNTED) {
        if (!unmount(lease->point, false)) {
            unmount(lease->point, true);
            outcome = DETACHED;
        }
        rmdir(lease->point);
        unlink(lease->lock_path);
    }
    lease_admit(lease);
    return outcome;
}

void lease_end(Lease *lease)
{
    if (unmount_if_unused(lease) != UNMOUNTED)
        close(take_fd(&lease->lock));
}

void lease_await_daemon(Lease *lease)
{
    if (lease->lock < 0)
        return;
    lock_byte(lease, DAEMON, F_RDLCK);
    close(take_fd(&lease->lock));
}

/* ---- In the daemon ---- */

/* Unmounting makes the daemon exit, which must wait until the files are removed too. */
static pthread_mutex_t unmounting = PTHREAD_MUTEX_INITIALIZER;

static void *watch(void *argument)
{
    const Lease *lease = argument;
    Outcome outcome = IN_USE;
    /* The gate comes first everywhere else, so the users' byte is let go before it is asked for. */
    while (outcome == IN_USE && lock_byte(lease, USERS, F_WRLCK) && lock_byte(lease, USERS, F_UNLCK)) {
        pthread_mutex_lock(&unmounting);
        outcome = unmount_if_unused(lease);
        pthread_mutex_unlock(&unmounting);
    }
    return NULL;
}

void lease_stop_watching(void)
{
    pthread_mutex_lock(&unmounting);
}

bool lease_watch(Lease *lease, Error *error)
{
    lease->lock = open(lease->lock_path, O_RDWR | O_CLOEXEC);
    /* Unlike the other locks this is the process's own, so the kernel tells its pid. */
    struct flock alive = {.l_type = F_WRLCK, .l_start = DAEMON, .l_len = 1};
    if (lease->lock < 0 || TEMP_FAILURE_RETRY(fcntl(lease->lock, F_SETLKW, &alive)))
        return error_from_errno(error, "cannot lock %s", lease->lock_path);
    pthread_t thread;
    return thread_start(&thread, watch, lease) ? !pthread_detach(thread)
                                               : error_from_errno(error, "cannot start a thread");
}

/* mirror FOLDER MOUNT_POINT MILLISECONDS [blank]
 *
 * Shows a folder as network storage would: every read waits, and many can wait at once. The kernel caches
 * what was read, so a new mount is a cold one. Prints its counts as JSON when it is unmounted.
 * With `blank`, all files have one inode number and one time, as a store that keeps neither may report.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define IN_FLIGHT 64
#define TEXT(token) #token
#define TEXT_OF(macro) TEXT(macro)

static int root;
static useconds_t delay;
static bool is_blank;
static atomic_long bytes;
static atomic_long reads;
static atomic_long lone_reads; /* those that began while no other was waiting */
static atomic_int waiting;

static const char *relative(const char *path)
{
    return path[1] ? path + 1 : ".";
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
    connection->max_background = IN_FLIGHT;
    connection->congestion_threshold = IN_FLIGHT;
    config->kernel_cache = 1;
    config->use_ino = 1;
    return NULL;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file)
{
    (void)file;
    if (fstatat(root, relative(path), status, 0))
        return -errno;
    if (is_blank && S_ISREG(status->st_mode)) {
        status->st_ino = 2;
        status->st_mtim = status->st_ctim = (struct timespec){0};
    }
    return 0;
}

static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
    (void)offset, (void)file, (void)flags;
    struct dirent **entries;
    int count = scandirat(root, relative(path), &entries, NULL, NULL);
    if (count < 0)
        return -errno;
    for (int i = 0; i < count; i++) {
        fill(buffer, entries[i]->d_name, NULL, 0, 0);
        free(entries[i]);
    }
    free((void *)entries);
    return 0;
}

static int on_open(const char *path, struct fuse_file_info *file)
{
    int fd = openat(root, relative(path), O_RDONLY);
    file->fh = (uint64_t)fd;
    return fd < 0 ? -errno : 0;
}

static int on_read(const char *path, char *buffer, size_t size, off_t offset, struct fuse_file_info *file)
{
    (void)path;
    reads++;
    lone_reads += waiting++ == 0;
    usleep(delay);
    waiting--;
    ssize_t got = pread((int)file->fh, buffer, size, offset);
    if (got < 0)
        return -errno;
    bytes += got;
    return (int)got;
}

static int on_release(const char *path, struct fuse_file_info *file)
{
    (void)path;
    return close((int)file->fh) ? -errno : 0;
}

int main(int count, char **arguments)
{
    is_blank = count == 5;
    root = count == 4 || is_blank ? open(arguments[1], O_RDONLY | O_DIRECTORY) : -1;
    if (root < 0) {
        fputs("usage: mirror FOLDER MOUNT_POINT MILLISECONDS [blank]\n", stderr);
        return 2;
    }
    delay = (useconds_t)(strtod(arguments[3], NULL) * 1000);

    static const struct fuse_operations operations = {
        .init = on_init,
        .getattr = on_getattr,
        .readdir = on_readdir,
        .open = on_open,
        .read = on_read,
        .release = on_release,
    };
#if FUSE_USE_VERSION >= 312
    char options[] = "ro,max_threads=" TEXT_OF(IN_FLIGHT);
#else
    char options[] = "ro,max_idle_threads=" TEXT_OF(IN_FLIGHT);
#endif
    char *for_fuse[] = {arguments[0], arguments[2], "-f", "-o", options, NULL};
    int status = fuse_main(5, for_fuse, &operations, NULL);
    printf("{\"bytes\": %ld, \"reads\": %ld, \"lone_reads\": %ld}\n", bytes, reads, lone_reads);
    return status;
}

#include "reshard/cache/identity.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "reshard/base/map.h"
#include "reshard/cache/io.h"

typedef enum {
    UNKNOWN,
    LOCAL,          /* this kernel sets every ctime, but an image's builder may have set the first */
    REMOTE,         /* a server sets it, unless what it exports is an image */
    REMOTE_SECONDS, /* the same in whole seconds, with inode numbers that are not reused */
    LAYERED,        /* images, and overlays that may hold them: stat data tells files apart in one mount */
} Storage;

static const struct {
    uint32_t magic;
    Storage storage;
} file_systems[] = {
    {0x0000ef53, LOCAL},          /* ext4 */
    {0x58465342, LOCAL},          /* XFS */
    {0x9123683e, LOCAL},          /* Btrfs */
    {0xf2f52010, LOCAL},          /* F2FS */
    {0x2fc12fc1, LOCAL},          /* ZFS */
    {0xca451a4e, LOCAL},          /* bcachefs */
    {0x01021994, LOCAL},          /* tmpfs */
    {0x00006969, REMOTE},         /* NFS */
    {0x47504653, REMOTE},         /* GPFS */
    {0x00c36400, REMOTE},         /* CephFS */
    {0xaad7aaea, REMOTE},         /* PanFS */
    {0x0bd00bd0, REMOTE_SECONDS}, /* Lustre */
    {0x19830326, REMOTE_SECONDS}, /* BeeGFS */
    {0x73717368, LAYERED},        /* SquashFS */
    {0xe0f5e1e2, LAYERED},        /* EROFS */
    {0x00009660, LAYERED},        /* ISO 9660 */
    {0x794c7630, LAYERED},        /* OverlayFS */
};

static Storage storage_of(int fd)
{
    struct statfs system;
    if (fstatfs(fd, &system))
        return UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(file_systems); i++)
        if (file_systems[i].magic == (uint32_t)system.f_type)
            return file_systems[i].storage;
    return UNKNOWN;
}

/* An image file can be copied and edited with no kernel to move its files' times. */
static bool may_be_an_image(dev_t device)
{
    if (!major(device))
        return false;
    char link[64];
    char target[PATH_MAX] = "";
    snprintf(link, sizeof link, "/sys/dev/block/%u:%u", major(device), minor(device));
    return readlink(link, target, sizeof target - 1) < 0 || strstr(target, "/block/loop") ||
           strstr(target, "/block/nbd");
}

/* The nanoseconds of a clock do not recur; the tools that build images store whole seconds. */
static bool stat_is_enough(Storage storage, const struct stat *status)
{
    bool from_a_clock = status->st_ctim.tv_nsec != 0;
    if (storage == LOCAL)
        return from_a_clock && !may_be_an_image(status->st_dev);
    return storage == REMOTE ? from_a_clock : storage == REMOTE_SECONDS;
}

static uint64_t mix(uint64_t first, uint64_t second)
{
    return hash_bytes((uint64_t[]){first, second}, 2 * sizeof(uint64_t));
}

static uint64_t this_boot; /* 0 if it is not known */
static uint64_t this_process;

static void name_boot_and_process(void)
{
    char id[36];
    SCOPED_FD int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, id, sizeof id) == sizeof id)
        this_boot = hash_bytes(id, sizeof id);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    this_process = mix(mix(this_boot, (uint64_t)getpid()), hash_bytes(&now, sizeof now));
}

/* An id that no other mount gets until the next boot, or 0 before Linux 6.8. */
static uint64_t unique_mount_id(int fd)
{
#ifdef STATX_MNT_ID
    enum { UNIQUE_ID = 0x4000 }; /* STATX_MNT_ID_UNIQUE, which older headers lack */
    struct statx status;
    if (!statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, UNIQUE_ID, &status) && status.stx_mask & UNIQUE_ID)
        return status.stx_mnt_id;
#endif
    (void)fd;
    return 0;
}

Identity identity_of(int fd, const char *path, const struct stat *status)
{
    Storage storage = storage_of(fd);
    if (stat_is_enough(storage, status))
        return (Identity){.is_lasting = true};

    static pthread_once_t named = PTHREAD_ONCE_INIT;
    pthread_once(&named, name_boot_and_process);
    uint64_t mount = this_boot ? unique_mount_id(fd) : 0;
    uint64_t mounting = mount ? mix(this_boot, mount) : this_process;
    if (mount && (storage == LOCAL || storage == LAYERED))
        return (Identity){mounting, mounting, true};

    /* Even two files that are there at once may have the same stat data. */
    uint64_t place = mix(mounting, hash_bytes(path, strlen(path)));
    static atomic_uint_fast64_t openings;
    return (Identity){place, mix(this_process, mount ? place : ++openings), false};
}

#include "fs/mount/head_start.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>

#include "fs/base/scope.h"
#include "fs/mount/operations.h"

#define HEAD_START _IOW('k', 0xc4, Ranks)

void head_start_ask(const char *point, Ranks ranks)
{
    SCOPED(fd) int root = open(point, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (root >= 0)
        ioctl(root, HEAD_START, &ranks);
}

static void prepare(void *runtime, const Entry *entry)
{
    recipe_prepare(runtime, &entry->content);
}

static void on_ioctl(fuse_req_t request, fuse_ino_t id, unsigned command, void *address,
                     struct fuse_file_info *file, unsigned flags, const void *in, size_t in_size,
                     size_t out_size)
{
    (void)address;
    (void)file;
    (void)flags;
    (void)out_size;
    const Mount *mount = fuse_req_userdata(request);
    Ranks ranks = {0};
    if (command == HEAD_START && in_size == sizeof ranks)
        memcpy(&ranks, in, sizeof ranks);
    Error error;
    if (id != FUSE_ROOT_ID || !mount->options->has_view || fuse_req_ctx(request)->uid != geteuid() ||
        ranks.rank < 0 || ranks.rank >= ranks.size)
        fuse_reply_err(request, ENOTTY);
    else if (engine_files_of_rank(mount->engine, &mount->options->view, ranks.rank, ranks.size, prepare,
                                  mount->runtime, &error))
        fuse_reply_ioctl(request, 0, NULL, 0);
    else
        fuse_reply_err(request, error.code);
}

void add_head_start_operations(struct fuse_lowlevel_ops *operations)
{
    operations->ioctl = on_ioctl;
}

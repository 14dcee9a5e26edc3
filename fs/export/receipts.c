#include "fs/export/receipts.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#include "fs/base/file.h"
#include "fs/base/scope.h"
#include "reshard/base/map.h"

typedef struct {
    char name[64];
} Receipt;

static uint64_t digest_of(const Walk *walk)
{
    char view[VIEW_NAME_SIZE];
    view_name(walk->view, view);
    uint64_t digest = hash_bytes(view, strlen(view));
    for (size_t i = 0; i < walk->items.count; i++) {
        const Item *item = &walk->items.items[i];
        if (S_ISDIR(item->stat.st_mode))
            continue;
        uint64_t facts[] = {digest, hash_bytes(item->path, strlen(item->path)), (uint64_t)item->stat.st_size,
                            (uint64_t)item->stat.st_mtime};
        digest = hash_bytes(facts, sizeof facts);
    }
    return digest;
}

static Receipt receipt_of(uint64_t digest, int rank, int size)
{
    Receipt receipt;
    snprintf(receipt.name, sizeof receipt.name, ".ckptfs-%016" PRIx64 "-%d-of-%d", digest, rank, size);
    return receipt;
}

void receipt_withdraw(const Target *target, const Walk *walk, Ranks ranks)
{
    unlinkat(target->folder, receipt_of(digest_of(walk), ranks.rank, ranks.size).name, 0);
}

bool receipt_leave(const Target *target, const Walk *walk, Ranks ranks, bool *last, Error *error)
{
    *last = ranks.size == 1;
    if (*last)
        return true;
    uint64_t digest = digest_of(walk);
    Receipt own = receipt_of(digest, ranks.rank, ranks.size);
    SCOPED(fd) int fd = openat(target->folder, own.name, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0644);
    /* Opening the folder anew also makes NFS forget which names it took for absent. */
    if (fd < 0 || close(take_fd(&fd)) || file_sync_folder(target->folder))
        return error_from_errno(error, "cannot write in %s", target->path);

    for (int rank = 0; rank < ranks.size; rank++)
        if (faccessat(target->folder, receipt_of(digest, rank, ranks.size).name, F_OK, 0))
            return errno == ENOENT || error_from_errno(error, "cannot look into %s", target->path);
    /* Several may see them all, but only one can remove the first. */
    if (unlinkat(target->folder, receipt_of(digest, 0, ranks.size).name, 0))
        return errno == ENOENT || error_from_errno(error, "cannot write in %s", target->path);
    for (int rank = 1; rank < ranks.size; rank++)
        unlinkat(target->folder, receipt_of(digest, rank, ranks.size).name, 0);
    *last = true;
    return true;
}

#include "reshard/store/access.h"

#include <endian.h>
#include <errno.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <sys/xattr.h>

#include "reshard/base/clock.h"

enum { MAX_ACL_ENTRIES = 256 };

/* The mode that is true for everyone in each class. With an access list the group's bits are only a mask, and
 * an entry can shut out someone whom the mode lets in. */
static mode_t plain_mode(const Resolved *file)
{
    struct {
        struct posix_acl_xattr_header header;
        struct posix_acl_xattr_entry entries[MAX_ACL_ENTRIES];
    } list;
    mode_t mode = file->stat.st_mode;
    if (!file->path) /* the result of an earlier merge */
        return mode;
    ssize_t size = getxattr(file->path, "system.posix_acl_access", &list, sizeof list);
    if (size < 0 && errno != ENODATA && errno != ENOTSUP && errno != ERANGE)
        refuse_errno("cannot read the permissions of %s", file->path);
    if (size < (ssize_t)sizeof list.header)
        return size < 0 && errno == ERANGE ? mode & ~(mode_t)077 : mode;

    mode_t mask = mode >> 3 & 7;
    for (size_t i = 0; i < ((size_t)size - sizeof list.header) / sizeof list.entries[0]; i++) {
        int tag = le16toh(list.entries[i].e_tag);
        mode_t denied = 7 & ~(le16toh(list.entries[i].e_perm) & mask);
        if (tag == ACL_USER || tag == ACL_GROUP_OBJ)
            mode &= ~(denied << 3);
        if (tag == ACL_USER || tag == ACL_GROUP)
            mode &= ~denied;
    }
    return mode;
}

/* What the owner, the group and the others of `merged` are sure to be allowed on `file`. Who is in which
 * group is not known here, so a class gets only what all the classes its members might fall in have. */
static mode_t assured(const struct stat *merged, const Resolved *file)
{
    const struct stat *other = &file->stat;
    mode_t mode = plain_mode(file);
    mode_t owner = mode >> 6 & 7;
    mode_t group = mode >> 3 & 7;
    mode_t rest = mode & 7;
    bool same_owner = other->st_uid == merged->st_uid;
    bool same_group = other->st_gid == merged->st_gid;
    mode_t as_owner = same_owner || other->st_uid == 0 ? 7 : owner;
    mode_t for_owner = same_owner ? owner : merged->st_uid == 0 ? 7 : group & rest;
    mode_t for_group = as_owner & (same_group ? group : group & rest);
    mode_t for_rest = as_owner & (same_group ? rest : group & rest);
    return for_owner << 6 | for_group << 3 | for_rest;
}

static struct timespec later(struct timespec a, struct timespec b)
{
    return time_compare(a, b) > 0 ? a : b;
}

void access_pass_gate(struct stat *merged, const Resolved *gate)
{
    merged->st_mode &= S_IFMT | (assured(merged, gate) & 0111) * 7;
}

uint64_t access_hash(const struct stat *merged)
{
    uint64_t rights[] = {merged->st_uid, merged->st_gid, merged->st_mode};
    return hash_bytes(rights, sizeof rights);
}

void access_merge(struct stat *merged, const Resolved *source)
{
    const struct stat *stat = &source->stat;
    if (!merged->st_mode) {
        *merged = (struct stat){.st_mode = stat->st_mode & (S_IFMT | 0777),
                                .st_uid = stat->st_uid,
                                .st_gid = stat->st_gid,
                                .st_nlink = 1};
    }
    merged->st_mode &= S_IFMT | assured(merged, source);
    FOR_EACH(gate, source->gates)
        access_pass_gate(merged, gate);
    merged->st_mtim = later(merged->st_mtim, stat->st_mtim);
    merged->st_ctim = later(merged->st_ctim, stat->st_ctim);
    merged->st_atim = merged->st_mtim;
}

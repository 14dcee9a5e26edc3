#include "reshard/scan/access.h"

/* What the owner, the group and the others of `merged` are sure to be allowed on `other`. Who is in which
 * group is not known here, so a class gets only what all the classes its members might fall in have. */
static mode_t assured(const struct stat *merged, const struct stat *other)
{
    mode_t owner = other->st_mode >> 6 & 7;
    mode_t group = other->st_mode >> 3 & 7;
    mode_t rest = other->st_mode & 7;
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
    return a.tv_sec > b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec > b.tv_nsec) ? a : b;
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
    merged->st_mode &= S_IFMT | assured(merged, stat);
    FOR_EACH(gate, source->gates)
        merged->st_mode &= S_IFMT | (assured(merged, gate) & 0111) * 7;
    merged->st_mtim = later(merged->st_mtim, stat->st_mtim);
    merged->st_ctim = later(merged->st_ctim, stat->st_ctim);
    merged->st_atim = merged->st_mtim;
}

#include "fs/save/caller.h"

#include <errno.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local Caller own;

bool caller_is_trusted(const Caller *caller)
{
    return !caller || !caller->uid || caller->uid == geteuid();
}

static bool is_in_group(const Caller *caller, gid_t group)
{
    for (int i = 0; i < caller->group_count; i++)
        if (caller->groups[i] == group)
            return true;
    return caller->gid == group;
}

bool caller_may(const Caller *caller, const struct stat *file, int access)
{
    if (caller_is_trusted(caller))
        return true;
    int shift = caller->uid == file->st_uid ? 6 : is_in_group(caller, file->st_gid) ? 3 : 0;
    return (file->st_mode >> shift & (mode_t)access) == (mode_t)access;
}

static void become(const Caller *user)
{
    /* The C library's setgroups() would change every thread. */
    syscall(SYS_setgroups, user->group_count, user->groups);
    setfsgid(user->gid);
    setfsuid(user->uid);
}

bool caller_enter(const Caller *caller)
{
    if (geteuid() || (!caller->uid && caller->gid == getegid()))
        return false;
    int count = getgroups(MAX_GROUPS, own.groups);
    own.group_count = count < 0 ? 0 : count;
    own.gid = getegid();
    become(caller);
    return true;
}

void caller_leave(const bool *entered)
{
    int kept = errno;
    if (*entered)
        become(&own);
    errno = kept;
}

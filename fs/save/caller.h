/* The user behind a request. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

enum { MAX_GROUPS = 1024 };

typedef struct {
    uid_t uid;
    gid_t gid;
    int group_count;
    gid_t groups[MAX_GROUPS];
} Caller;

/* Root, or whoever mounted: they could read the source themselves. NULL stands for the daemon. */
bool caller_is_trusted(const Caller *caller);

/* Whether the file's mode grants `access`, made of R_OK, W_OK and X_OK. */
bool caller_may(const Caller *caller, const struct stat *file, int access);

/* In a daemon run by root, makes this thread use files as the caller until the scope ends. So what it creates
 * is the caller's, and no race with a rename can lend the caller root's rights. */
#define ACT_AS(caller) __attribute__((cleanup(caller_leave), unused)) bool acting = caller_enter(caller)

bool caller_enter(const Caller *caller);
void caller_leave(const bool *entered); /* keeps errno */

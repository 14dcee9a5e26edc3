#include "tests/faults/inject.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/types.h>

static _Atomic FaultKind armed;
static atomic_long calls;
static atomic_long fatal_call;

void fault_arm(FaultKind kind, long nth)
{
    armed = kind;
    calls = 0;
    fatal_call = nth;
}

long fault_disarm(void)
{
    fatal_call = 0;
    return calls;
}

static bool fails(FaultKind kind)
{
    if (kind != armed || ++calls != fatal_call)
        return false;
    errno = kind == FAULT_ALLOCATION ? ENOMEM : EIO;
    return true;
}

/* CMakeLists.txt finds the names to wrap in the lines below. */
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and lists of parameters
#define WRAP(name, kind, type, failure, parameters, arguments)  \
    type __real_##name parameters;                              \
    type __wrap_##name parameters;                              \
    type __wrap_##name parameters                               \
    {                                                           \
        return fails(kind) ? failure : __real_##name arguments; \
    }
#define ALLOCATOR(name, parameters, arguments) \
    WRAP(name, FAULT_ALLOCATION, void *, NULL, parameters, arguments)
#define CALL(name, ...) WRAP(name, FAULT_SYSTEM_CALL, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
ALLOCATOR(malloc, (size_t size), (size))
ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(realloc, (void *old, size_t size), (old, size))
ALLOCATOR(reallocarray, (void *old, size_t count, size_t size), (old, count, size))
ALLOCATOR(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
ALLOCATOR(EVP_MD_CTX_new, (void), ())

CALL(open64, int, -1, (const char *path, int flags, mode_t mode), (path, flags, mode))
CALL(openat64, int, -1, (int at, const char *path, int flags, mode_t mode), (at, path, flags, mode))
CALL(mkostemp64, int, -1, (char *path, int flags), (path, flags))
CALL(stat64, int, -1, (const char *path, void *out), (path, out))
CALL(lstat64, int, -1, (const char *path, void *out), (path, out))
CALL(fstat64, int, -1, (int fd, void *out), (fd, out))
CALL(fstatat64, int, -1, (int at, const char *path, void *out, int flags), (at, path, out, flags))
CALL(fstatvfs64, int, -1, (int fd, void *out), (fd, out))
CALL(access, int, -1, (const char *path, int mode), (path, mode))
CALL(faccessat, int, -1, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
CALL(getxattr, ssize_t, -1, (const char *path, const char *name, void *out, size_t size), (path, name, out, size))
CALL(readlink, ssize_t, -1, (const char *path, char *out, size_t size), (path, out, size))
CALL(realpath, char *, NULL, (const char *path, char *out), (path, out))
CALL(opendir, DIR *, NULL, (const char *path), (path))
CALL(fdopendir, DIR *, NULL, (int fd), (fd))
CALL(readdir64, void *, NULL, (DIR *stream), (stream))
CALL(mmap64, void *, MAP_FAILED, (void *at, size_t size, int access, int flags, int fd, off_t from), (at, size, access, flags, fd, from))
CALL(madvise, int, -1, (void *at, size_t size, int advice), (at, size, advice))
CALL(pread64, ssize_t, -1, (int fd, void *out, size_t size, off_t from), (fd, out, size, from))
CALL(preadv64, ssize_t, -1, (int fd, const void *pieces, int count, off_t from), (fd, pieces, count, from))
CALL(pwrite64, ssize_t, -1, (int fd, const void *bytes, size_t size, off_t to), (fd, bytes, size, to))
CALL(fallocate64, int, -1, (int fd, int mode, off_t from, off_t size), (fd, mode, from, size))
CALL(ftruncate64, int, -1, (int fd, off_t size), (fd, size))
CALL(futimens, int, -1, (int fd, const void *times), (fd, times))
CALL(flock, int, -1, (int fd, int how), (fd, how))
CALL(mkdir, int, -1, (const char *path, mode_t mode), (path, mode))
CALL(renameat, int, -1, (int at, const char *path, int to, const char *name), (at, path, to, name))
CALL(unlinkat, int, -1, (int at, const char *path, int flags), (at, path, flags))
CALL(pthread_create, int, EAGAIN, (pthread_t *thread, const void *how, void *(*work)(void *), void *argument), (thread, how, work, argument))
// clang-format on

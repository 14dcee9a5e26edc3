/* An entry is a file named by its key:
 *
 *     header | extent 0 | crc | extent 1 | crc | ...
 *
 * Each CRC covers the header, the extent's index and the extent, so no extent passes in another place. It is
 * written as a draft and renamed. It is not synced: what a power cut leaves fails the checks.
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libdeflate.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "reshard/cache/folder.h"
#include "reshard/cache/io.h"
#include "reshard/cache/store.h"

typedef struct {
    char format[16];
    uint64_t size;
    Key key;
} Header;

typedef struct {
    char text[CACHE_NAME_SIZE];
} Name;

static Header header_of(const CacheEntry *entry)
{
    return (Header){"ckptfs " CACHE_FORMAT, entry->size, entry->key};
}

static Name name_of(const CacheEntry *entry)
{
    Name name = {{0}};
    for (size_t i = 0; i < 2 * sizeof(Key); i++)
        name.text[i] = "0123456789abcdef"[entry->key.bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    return name;
}

static uint64_t extent_offset(uint64_t index)
{
    return sizeof(Header) + index * (EXTENT + sizeof(uint32_t));
}

static uint64_t file_size(const CacheEntry *entry)
{
    return sizeof(Header) + entry->size + howmany(entry->size, EXTENT) * sizeof(uint32_t);
}

static uint32_t extent_crc(const CacheEntry *entry, uint64_t index, const void *extent)
{
    Header header = header_of(entry);
    uint32_t crc = libdeflate_crc32(0, &header, sizeof header);
    crc = libdeflate_crc32(crc, &index, sizeof index);
    return libdeflate_crc32(crc, extent, extent_size(entry->size, index));
}

static int open_entry(const CacheEntry *entry)
{
    SCOPED_FD int folder = folder_open(entry->cache, false);
    return folder < 0 ? -1 : folder_open_file(folder, name_of(entry).text, O_RDONLY);
}

bool cache_entry_exists(const CacheEntry *entry)
{
    if (entry->size <= LARGEST_NOTE)
        return note_read(entry->cache, &entry->key, (char[LARGEST_NOTE]){0}, entry->size);
    SCOPED_FD int fd = open_entry(entry);
    Header expected = header_of(entry);
    Header found;
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0 || (uint64_t)status.st_size != file_size(entry) ||
        !read_exactly(fd, &found, sizeof found, 0) || memcmp(&found, &expected, sizeof found) != 0)
        return false;
    futimens(fd, NULL);
    return true;
}

bool cache_entry_read(const CacheEntry *entry, uint64_t index, void *out)
{
    if (entry->size <= LARGEST_NOTE)
        return note_read(entry->cache, &entry->key, out, entry->size);
    SCOPED_FD int fd = open_entry(entry);
    if (fd < 0)
        return false;
    if (index == 0)
        futimens(fd, NULL);
    uint32_t crc;
    struct iovec parts[] = {{out, extent_size(entry->size, index)}, {&crc, sizeof crc}};
    if (preadv(fd, parts, 2, (off_t)extent_offset(index)) == (ssize_t)(parts[0].iov_len + sizeof crc) &&
        crc == extent_crc(entry, index, out))
        return true;
    SCOPED_FD int folder = folder_open(entry->cache, false);
    if (folder >= 0)
        unlinkat(folder, name_of(entry).text, 0);
    return false;
}

void cache_entry_prefetch(const CacheEntry *entry, uint64_t offset, uint64_t size)
{
    SCOPED_FD int fd = entry->size <= LARGEST_NOTE ? -1 : open_entry(entry);
    for (uint64_t index = offset / EXTENT; fd >= 0 && index * EXTENT < offset + size; index++)
        posix_fadvise(fd, (off_t)extent_offset(index), EXTENT + sizeof(uint32_t), POSIX_FADV_WILLNEED);
}

/* Returns a locked file of the entry's size, so that other writers count it and leave it alone. */
static int open_draft(const CacheEntry *entry, int folder, Name *name)
{
    SCOPED_FD int lock = folder_reserve(entry->cache, folder, file_size(entry));
    if (lock < 0)
        return -1;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(name->text, sizeof name->text, DRAFT_PREFIX "%d-%jd.%ld", gettid(), (intmax_t)now.tv_sec,
             now.tv_nsec);
    int fd = folder_open_file(folder, name->text, O_WRONLY | O_CREAT | O_EXCL);
    if (fd < 0 || (flock(fd, LOCK_EX) == 0 && ftruncate(fd, (off_t)file_size(entry)) == 0))
        return fd;
    int cause = errno;
    close(fd);
    unlinkat(folder, name->text, 0);
    errno = cause;
    return -1;
}

static bool write_draft(const CacheEntry *entry, int fd, char *extent, FillExtent *fill, void *context)
{
    Header header = header_of(entry);
    if (!write_exactly(fd, &header, sizeof header, 0))
        return folder_report_failure(entry->cache);
    for (uint64_t index = 0; index * EXTENT < entry->size; index++) {
        if (!fill(context, index, extent))
            return false;
        size_t size = extent_size(entry->size, index);
        uint32_t crc = extent_crc(entry, index, extent);
        memcpy(extent + size, &crc, sizeof crc);
        if (!write_exactly(fd, extent, size + sizeof crc, extent_offset(index)))
            return folder_report_failure(entry->cache);
    }
    return true;
}

static bool write_file(const CacheEntry *entry, char *extent, FillExtent *fill, void *context)
{
    Name draft;
    SCOPED_FD int folder = folder_open(entry->cache, true);
    SCOPED_FD int fd = folder < 0 ? -1 : open_draft(entry, folder, &draft);
    if (fd < 0)
        return folder_report_failure(entry->cache);
    bool ok = write_draft(entry, fd, extent, fill, context);
    /* Under the lock, or a count in progress could see the file under neither name. */
    SCOPED_FD int lock = ok ? folder_reserve(entry->cache, folder, 0) : -1;
    if (lock >= 0 && renameat(folder, draft.text, folder, name_of(entry).text) == 0)
        return true;
    unlinkat(folder, draft.text, 0);
    return false;
}

bool cache_entry_write(const CacheEntry *entry, FillExtent *fill, void *context)
{
    char *extent = malloc(extent_size(entry->size, 0) + sizeof(uint32_t));
    bool ok = extent != NULL;
    if (ok && entry->size <= LARGEST_NOTE)
        ok = fill(context, 0, extent) && note_write(entry->cache, &entry->key, extent, entry->size);
    else if (ok)
        ok = write_file(entry, extent, fill, context);
    free(extent);
    return ok;
}

/* The input damages the files of a cache that holds two notes and an entry. Whatever is then found must be
 * what was stored, and storing must work again. The input is a list of edits of five bytes each:
 *
 *     kind | offset, three bytes | value
 */
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <unistd.h>

#include "reshard/cache/store.h"
#include "tests/fuzz/harness.h"

enum { EDIT = 5, MOST_EDITS = 16 };

static const uint64_t sizes[] = {4, 100, EXTENT + 5000};

static bool fill_extent(void *context, uint64_t index, void *out)
{
    const CacheEntry *entry = context;
    memset(out, entry->key.bytes[1] + (int)index, extent_size(entry->size, index));
    return true;
}

static void apply_edit(const glob_t *files, const uint8_t *edit)
{
    int fd = open(files->gl_pathv[edit[0] / 4 % files->gl_pathc], O_RDWR | O_CLOEXEC);
    off_t offset = (edit[1] | edit[2] << 8 | edit[3] << 16) % (lseek(fd, 0, SEEK_END) + 16);
    bool done = edit[0] % 4 ? pwrite(fd, &edit[4], 1, offset) == 1 : ftruncate(fd, offset) == 0;
    require(done && close(fd) == 0, "cannot edit the cache");
}

/* Whether all of it was found. */
static bool check_entry(Arena *arena, CacheEntry *entry)
{
    char *found = arena_alloc(arena, EXTENT, 1);
    char *stored = arena_alloc(arena, EXTENT, 1);
    for (uint64_t index = 0; index * EXTENT < entry->size; index++) {
        if (!cache_entry_read(entry, index, found))
            return false;
        fill_extent(entry, index, stored);
        require(!memcmp(found, stored, extent_size(entry->size, index)), "the cache gave wrong bytes");
    }
    return true;
}

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    const char *folder = scratch_folder(arena);
    Error error;
    Cache *cache = cache_open(folder, 1 << 30, &error);
    CacheEntry entries[COUNT_OF(sizes)];
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        entries[i] = (CacheEntry){cache, {{0, (uint8_t)(i + 1)}}, sizes[i]};
        require(cache_entry_write(&entries[i], fill_extent, &entries[i]), "cannot fill the cache");
    }

    glob_t files;
    require(glob(arena_printf(arena, "%s/*/*", folder), 0, NULL, &files) == 0, "the cache has no files");
    for (size_t i = 0; i < size / EDIT && i < MOST_EDITS; i++)
        apply_edit(&files, (const uint8_t *)bytes + i * EDIT);
    globfree(&files);

    for (CacheEntry *entry = entries; entry < entries + COUNT_OF(entries); entry++)
        require(check_entry(arena, entry) ||
                    (cache_entry_write(entry, fill_extent, entry) && check_entry(arena, entry)),
                "the cache does not recover");
    cache_close(cache);
}

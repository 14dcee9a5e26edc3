#include "tests/faults/view_digest.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

enum { STEP = 16 << 10 };

typedef struct {
    Engine *engine;
    Runtime *runtime;
    const View *view;
    uint64_t edge;
    uint32_t crc;
    const char *folder;
    Error *error;
    bool failed;
} Digest;

static void fold(Digest *digest, const void *bytes, size_t size)
{
    digest->crc = (uint32_t)crc32_z(digest->crc, bytes, size);
}

static bool fold_file(Digest *digest, const Entry *entry)
{
    uint64_t size = (uint64_t)entry->stat.st_size;
    fold(digest, &size, sizeof size);
    char bytes[STEP];
    for (uint64_t offset = 0; offset < size; offset += STEP) {
        if (offset >= digest->edge && size - offset > digest->edge)
            offset = size - digest->edge;
        size_t step = size - offset < STEP ? (size_t)(size - offset) : STEP;
        if (!recipe_copy(digest->runtime, &entry->content, offset, step, bytes, digest->error))
            return false;
        fold(digest, bytes, step);
    }
    return true;
}

static bool fold_folder(Digest *digest, const char *path);

static void fold_name(void *context, const char *name, bool is_folder)
{
    Digest *digest = context;
    char path[PATH_MAX];
    if (digest->failed)
        return;
    snprintf(path, sizeof path, "%s%s%s", digest->folder, *digest->folder ? "/" : "", name);
    fold(digest, path, strlen(path));
    Entry *entry = engine_lookup(digest->engine, digest->view, path, digest->error);
    digest->failed = !entry || !(is_folder ? fold_folder(digest, path) : fold_file(digest, entry));
    entry_release(entry);
}

static bool fold_folder(Digest *digest, const char *path)
{
    const char *outer = digest->folder;
    digest->folder = path;
    bool listed = engine_list(digest->engine, digest->view, path, fold_name, digest, digest->error);
    digest->folder = outer;
    return listed && !digest->failed;
}

bool view_digest(Engine *engine, Runtime *runtime, const View *view, uint64_t edge, uint32_t *crc,
                 Error *error)
{
    Digest digest = {.engine = engine, .runtime = runtime, .view = view, .edge = edge, .error = error};
    bool read = engine_check(engine, view, error) && fold_folder(&digest, "");
    *crc = digest.crc;
    return read;
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    (void)kind;
    (void)place;
    return remove(path);
}

void remove_tree(const char *path)
{
    nftw(path, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

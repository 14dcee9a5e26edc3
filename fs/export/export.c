#include "fs/export/export.h"

#include <fcntl.h>
#include <string.h>
#include <sys/statvfs.h>

#include "fs/base/file.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/cli/progress.h"
#include "fs/export/receipts.h"
#include "reshard/base/log.h"

typedef VECTOR(const Item *) Files;

typedef struct {
    Walk *walk;
    Target target;
    Ranks ranks;

    Files present;  /* of this rank's share, and of the trackers */
    Files missing;  /* of this rank's share */
    Files trackers; /* that are missing */
} Export;

/* Sorts the files by what is in the target. Refuses what would be overwritten, as far as sizes tell. */
static void survey(void *argument)
{
    Export *export = argument;
    const Target *target = &export->target;
    Arena *arena = export->walk->arena;
    Error error;
    FOR_EACH(item, export->walk->items) {
        struct stat found;
        bool present = !fstatat(target->folder, *item->path ? item->path : ".", &found, AT_SYMLINK_NOFOLLOW);
        if (!present && errno != ENOENT)
            refuse_errno("cannot look at %s/%s", target->path, item->path);
        bool is_folder = S_ISDIR(item->stat.st_mode);
        if (present && (is_folder ? !S_ISDIR(found.st_mode)
                                  : !S_ISREG(found.st_mode) || found.st_size != item->stat.st_size)) {
            target_conflict(target, item, &error);
            refuse_with(&error);
        }
        if (is_folder)
            continue;

        bool own = item->rank == export->ranks.rank && !item->is_tracker;
        if (own && !target_clear_draft(target, item, &error))
            refuse_with(&error);
        Files *files = present ? &export->present : item->is_tracker ? &export->trackers : &export->missing;
        if (own || item->is_tracker)
            PUSH(arena, *files, item);
    }
}

/* For all ranks together. The disk is asked first, so that ranks which write meanwhile are never counted
 * twice. */
static bool check_space(const Export *export, Error *error)
{
    struct statvfs disk;
    if (fstatvfs(export->target.folder, &disk) || !disk.f_blocks)
        return true;
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    uint64_t needed = 0;
    FOR_EACH(item, export->walk->items)
        if (!S_ISDIR(item->stat.st_mode))
            needed += target_bytes_to_write(&export->target, item);
    return needed <= available ||
           error_set(error, ENOSPC, "the export needs %s, and %s has %s free; make room, or mount it instead",
                     size_text(needed).text, export->target.path, size_text(available).text);
}

static bool make_folders(const Export *export, Error *error)
{
    const Target *target = &export->target;
    FOR_EACH(item, export->walk->items) {
        if (!S_ISDIR(item->stat.st_mode) || !*item->path)
            continue;
        if (mkdirat(target->folder, item->path, (item->stat.st_mode & 0777) | S_IRWXU) && errno != EEXIST)
            return error_from_errno(error, "cannot create %s/%s", target->path, item->path);
    }
    return true;
}

static bool sync_folders(const Export *export, Error *error)
{
    const Target *target = &export->target;
    FOR_EACH(item, export->walk->items) {
        if (!S_ISDIR(item->stat.st_mode))
            continue;
        SCOPED(fd) int folder = openat(target->folder, *item->path ? item->path : ".", O_PATH | O_CLOEXEC);
        if (folder < 0 || file_sync_folder(folder))
            return error_from_errno(error, "cannot write %s/%s", target->path, item->path);
    }
    return true;
}

static bool visit_all(Export *export, const Files *files, const Visitor *visitor, Error *error)
{
    return sweep_files(export->walk, files->items, files->count, visitor, &export->target, error);
}

static bool write_trackers(Export *export, Error *error)
{
    FOR_EACH(tracker, export->trackers)
        if (!target_clear_draft(&export->target, *tracker, error))
            return false;
    return visit_all(export, &export->trackers, &target_writer, error) && sync_folders(export, error);
}

static bool export_share(Export *export, Error *error)
{
    receipt_withdraw(&export->target, export->walk, export->ranks);
    bool last;
    if (!attempt(survey, export, error) || !check_space(export, error) ||
        !visit_all(export, &export->present, &target_checker, error) || !make_folders(export, error) ||
        !visit_all(export, &export->missing, &target_writer, error) || !sync_folders(export, error) ||
        !receipt_leave(&export->target, export->walk, export->ranks, &last, error))
        return false;
    if (export->ranks.size > 1)
        log_notice("rank %d of %d wrote %zu files; %s", export->ranks.rank, export->ranks.size,
                   export->missing.count,
                   last ? "it is the last, and completes the export" : "the other ranks write the rest");
    return !last || write_trackers(export, error);
}

/* The target may hold the source, as long as no folder of the view would land on it. */
static bool check_apart(const Walk *walk, const char *path, Error *error)
{
    const char *source = engine_root(walk->engine);
    for (size_t i = 0; i < walk->items.count; i++) {
        char landing[PATH_MAX];
        if (!pathname_join(landing, path, walk->items.items[i].path, error))
            return false;
        if (!strcmp(landing, source))
            return error_set(error, EINVAL,
                             "the export would write into its source, %s; choose another folder", source);
    }
    return true;
}

static bool make_target(const Walk *walk, const char *path, Error *error)
{
    char parent[PATH_MAX];
    mode_t mode = (walk->items.items[0].stat.st_mode & 0777) | S_IRWXU;
    return pathname_make_folder(pathname_parent(parent, path), error) &&
           (!mkdir(path, mode) || errno == EEXIST || error_from_errno(error, "cannot create %s", path));
}

bool export_walk(Walk *walk, Runtime *runtime, const char *path, Ranks ranks, Error *error)
{
    if (!check_apart(walk, path, error) || !ranks_divide(walk, ranks.size, error) ||
        !make_target(walk, path, error))
        return false;
    SCOPED(fd) int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return error_from_errno(error, "cannot export to %s", path);
    return export_share(&(Export){.walk = walk, .target = {path, folder, runtime}, .ranks = ranks}, error);
}

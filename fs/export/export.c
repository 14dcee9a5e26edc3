#include "fs/export/export.h"

#include <fcntl.h>
#include <string.h>
#include <sys/statvfs.h>

#include "fs/base/closed.h"
#include "fs/base/file.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/cli/progress.h"
#include "fs/export/receipts.h"
#include "fs/export/strangers.h"
#include "reshard/base/log.h"

typedef VECTOR(const Item *) Files;

typedef struct {
    Walk *walk;
    ExportFolder target;
    Ranks ranks;

    Receipts *receipts;

    Files present;   /* of this rank's share, and of the trackers */
    Files unvouched; /* present, of ranks that are not known to work on the same export */
    Files missing;   /* of this rank's share */
    Files links;     /* missing too, but with an original */
    Files trackers;  /* that are missing */
} Export;

static Files *list_for(Export *export, const Item *item, bool present)
{
    if (item->is_tracker)
        return present ? &export->present : &export->trackers;
    if (present && target_is_linked(&export->target, item))
        return NULL;
    if (item->rank == export->ranks.rank)
        return present ? &export->present : item->original ? &export->links : &export->missing;
    return present && !receipts_vouch_for(export->receipts, item->rank) ? &export->unvouched : NULL;
}

/* Sorts the files by what is in the target. Refuses what would be overwritten, as far as sizes tell. */
static void survey(void *argument)
{
    Export *export = argument;
    const ExportFolder *target = &export->target;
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
        Files *files = list_for(export, item, present);
        if (files)
            PUSH(arena, *files, item);
    }
    /* A rank that adds nothing can mix nothing. */
    if (!export->missing.count && !export->links.count && !receipts_has_unnamed(export->receipts))
        export->unvouched.count = 0;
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
        if (!S_ISDIR(item->stat.st_mode) && !item->original)
            needed += target_bytes_to_write(&export->target, item);
    return needed <= available ||
           error_set(error, ENOSPC, "the export needs %s, and %s has %s free; make room, or mount it instead",
                     size_text(needed).text, export->target.path, size_text(available).text);
}

static bool make_folder(int above, const char *path, const struct stat *original, mode_t mask)
{
    if (mkdirat(above, path, closed_mode(original)))
        return errno == EEXIST;
    SCOPED(fd) int made = openat(above, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (made >= 0)
        closed_give_group(made, original, mask);
    return made >= 0;
}

/* A folder that was there already may be more open than the source's. It is not the export's to change, so
 * what goes into it is closed instead. */
static bool make_folders(Export *export, Error *error)
{
    const ExportFolder *target = &export->target;
    Item *items = export->walk->items.items;
    FOR_EACH(item, export->walk->items) {
        if (!*item->path)
            continue;
        const Item *parent = &items[item->parent];
        struct stat real;
        if (fstatat(target->folder, *parent->path ? parent->path : ".", &real, AT_SYMLINK_NOFOLLOW))
            return error_from_errno(error, "cannot look at %s/%s", target->path, parent->path);
        if (closed_is_wider(&real, &parent->stat, X_OK))
            closed_narrow(&item->stat, &parent->stat, X_OK);
        if (S_ISDIR(item->stat.st_mode) &&
            !make_folder(target->folder, item->path, &item->stat, target->umask))
            return error_from_errno(error, "cannot create %s/%s", target->path, item->path);
    }
    /* Hard links share one mode. */
    FOR_EACH(item, export->walk->items)
        if (item->original)
            closed_narrow(&items[item->original - items].stat, &item->stat, R_OK);
    return true;
}

static bool sync_folders(const Export *export, Error *error)
{
    const ExportFolder *target = &export->target;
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

static bool make_links(Export *export, Error *error)
{
    Files *links = &export->links;
    size_t left = 0;
    FOR_EACH(link, *links) {
        /* The tracker may have moved on since the walk, and the files beside this one with it. */
        SCOPED(entry) Entry *entry = walk_entry(export->walk, *link, error);
        if (!entry)
            return false;
        if (!target_link(&export->target, *link))
            links->items[left++] = *link;
    }
    return sweep_files(export->walk, links->items, left, &target_writer, &export->target, error);
}

static bool check_target(Export *export, Error *error)
{
    return attempt(survey, export, error) && strangers_check(&export->target, export->walk, error) &&
           check_space(export, error) && visit_all(export, &export->present, &target_checker, error) &&
           visit_all(export, &export->unvouched, &target_checker, error);
}

static void list_other_copies(void *argument)
{
    Export *export = argument;
    export->unvouched.count = 0;
    FOR_EACH(item, export->walk->items)
        if (!S_ISDIR(item->stat.st_mode) && !item->is_tracker && item->rank != export->ranks.rank &&
            !receipts_vouch_for(export->receipts, item->rank) && !target_is_linked(&export->target, item))
            PUSH(export->walk->arena, export->unvouched, item);
}

/* Only the bytes show that ranks which read different copies of the source have read the same. */
static bool check_other_copies(Export *export, Error *error)
{
    return attempt(list_other_copies, export, error) &&
           visit_all(export, &export->unvouched, &target_checker, error);
}

static bool export_share(Export *export, Error *error)
{
    Receipts *receipts = export->receipts;
    if (!receipts_begin(receipts, &export->target, export->walk, export->ranks, error) ||
        !check_target(export, error))
        return false;
    receipts_take_over(receipts);
    bool last;
    if (!make_folders(export, error) || !visit_all(export, &export->missing, &target_writer, error) ||
        !make_links(export, error) || !sync_folders(export, error) ||
        !receipts_finish(receipts, &last, error) || (last && !check_other_copies(export, error)))
        return false;
    if (export->ranks.size > 1)
        log_notice("rank %d of %d wrote %zu files; %s", export->ranks.rank, export->ranks.size,
                   export->missing.count + export->links.count,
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

static bool make_target(const Walk *walk, const char *path, mode_t mask, Error *error)
{
    char parent[PATH_MAX];
    return pathname_make_folder(pathname_parent(parent, path), error) &&
           (make_folder(AT_FDCWD, path, &walk->items.items[0].stat, mask) ||
            error_from_errno(error, "cannot create %s", path));
}

bool export_walk(Walk *walk, Runtime *runtime, const char *path, Ranks ranks, Error *error)
{
    mode_t mask = umask(077);
    umask(mask);
    if (!check_apart(walk, path, error) || !ranks_divide(walk, ranks.size, error) ||
        !make_target(walk, path, mask, error))
        return false;
    SCOPED(fd) int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return error_from_errno(error, "cannot export to %s", path);
    Export export = {.walk = walk, .target = {path, folder, runtime, mask}, .ranks = ranks};
    SCOPED(receipts) Receipts receipts = {.claim = -1};
    export.receipts = &receipts;
    return export_share(&export, error);
}

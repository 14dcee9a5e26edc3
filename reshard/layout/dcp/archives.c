#include "reshard/layout/dcp/archives.h"

#include <inttypes.h>
#include <sys/param.h>

#include "reshard/format/dcp.h"

/* A rank reads all of every chunk that it touches, and a file is laid out whole when it is looked up. */
static const uint64_t CHUNK_BYTES = 64 << 20, FILE_BYTES = UINT64_C(4) << 30;
enum { FILE_ARCHIVES = 1024 };

typedef struct {
    const char *name;
    size_t number;
    int axes;
    int64_t items[MAX_STACKS];
    const Logical *example; /* one item; NULL for objects */
} Listing;

typedef struct {
    const Logical *rows; /* or NULL */
    Object *object;
    int axes[2]; /* of size 1 before the tensor's own, under each name; -1 for no alias */
    uint64_t offset;
    uint64_t lengths[2];
    const char *file;
} Archive;

typedef VECTOR(Archive *) ArchiveFile;

/* One name of one archive. */
typedef struct {
    Listing *listing;
    int64_t index[MAX_STACKS];
    int64_t first_row;
    const Archive *archive;
    bool is_alias;
} Mention;

struct Archives {
    Plan *plan;
    Map listings; /* by name */
    size_t listing_count;
    VECTOR(Mention) mentions;
    VECTOR(ArchiveFile *) files;
    uint64_t file_size; /* of the last */
    Map by_object;
    Map by_form; /* an archive of the same length */
};

Archives *archives_begin(Plan *plan)
{
    Archives *archives = NEW(plan->arena, Archives);
    archives->plan = plan;
    return archives;
}

/* ---- One archive ---- */

static Shape in_stack(const Shape *shape, int axes, const int64_t *sizes)
{
    Shape stacked = {.axes = shape->axes + axes};
    for (int axis = 0; axis < axes; axis++)
        stacked.size[axis] = sizes ? sizes[axis] : 1;
    memcpy(stacked.size + axes, shape->size, (size_t)shape->axes * sizeof *shape->size);
    return stacked;
}

static const Recipe *lay_out(Arena *arena, const Archive *archive, const Logical *rows, bool crc,
                             uint64_t *first_size)
{
    Object *forms[2] = {0};
    if (rows) {
        Object *storage = object_storage(arena, rows->dtype, logical_bytes(arena, rows));
        for (int i = 0; i < 2 && archive->axes[i] >= 0; i++) {
            Shape shape = in_stack(&rows->shape, archive->axes[i], NULL);
            forms[i] = object_tensor(arena, storage, &shape);
        }
    } else {
        forms[0] = object_container(arena, OBJECT_LIST);
        object_append(arena, forms[0], archive->object);
    }
    return torch_write_twice(arena, (Graph){forms[0], TORCH_PROTOCOL}, forms[1], crc, first_size);
}

static void measure(Archives *archives, Archive *archive)
{
    Arena *arena = archives->plan->arena;
    const Logical *rows = archive->rows;
    int64_t form[3 + MAX_AXES] = {rows ? rows->dtype - dtypes : 0, archive->axes[0], archive->axes[1]};
    size_t count = rows ? (size_t)rows->shape.axes : 0;
    if (rows)
        memcpy(form + 3, rows->shape.size, count * sizeof *form);
    void **alike = rows ? map_place(arena, &archives->by_form, form, (3 + count) * sizeof *form) : NULL;
    if (alike && *alike) {
        memcpy(archive->lengths, ((const Archive *)*alike)->lengths, sizeof archive->lengths);
        return;
    }
    Arena *scratch = arena_child(arena);
    const Logical *zeros = rows ? logical_zeros(scratch, rows->dtype, &rows->shape) : NULL;
    archive->lengths[1] = recipe_size(lay_out(scratch, archive, zeros, false, &archive->lengths[0]));
    arena_clear(scratch);
    if (alike)
        *alike = archive;
}

static const Archive *store(Archives *archives, Archive content)
{
    Arena *arena = archives->plan->arena;
    Archive *archive = arena_copy(arena, &content, sizeof content);
    measure(archives, archive);
    ArchiveFile *file = archives->files.count ? archives->files.items[archives->files.count - 1] : NULL;
    if (!file || file->count == FILE_ARCHIVES || archives->file_size + archive->lengths[1] > FILE_BYTES) {
        archive->file = arena_printf(arena, "__%zu_0.distcp", archives->files.count);
        PUSH(arena, archives->files, file = NEW(arena, ArchiveFile));
        archives->file_size = 0;
    } else {
        archive->file = file->items[0]->file;
    }
    archive->offset = archives->file_size;
    archives->file_size += archive->lengths[1];
    PUSH(arena, *file, archive);
    return archive;
}

/* ---- Names ---- */

static void mention(Archives *archives, const EntryName *name, const Logical *example, Mention entry)
{
    Arena *arena = archives->plan->arena;
    Listing *listing = map_get(&archives->listings, name->name);
    if (!listing) {
        listing = NEW(arena, Listing);
        *listing = (Listing){arena_strdup(arena, name->name), archives->listing_count++, name->axes,
                             .example = example};
        map_set(arena, &archives->listings, listing->name, listing);
    } else if (listing->axes != name->axes || !example != !listing->example ||
               (!name->axes && !entry.first_row) || (example && !logical_alike(example, listing->example))) {
        refuse("%s: several tensors that are not alike would be %s in a distributed checkpoint; leave out "
               "format=",
               archives->plan->model->label, name->name);
    }
    for (int axis = 0; axis < name->axes; axis++) {
        entry.index[axis] = name->index[axis];
        listing->items[axis] = MAX(listing->items[axis], name->index[axis] + 1);
    }
    entry.listing = listing;
    PUSH(arena, archives->mentions, entry);
}

void archives_add_tensor(Archives *archives, const EntryName *name, const EntryName *alias,
                         const Logical *tensor, int64_t sections)
{
    Arena *arena = archives->plan->arena;
    if (tensor->shape.axes + name->axes > MAX_AXES)
        refuse("%s of %s has too many axes to be stacked", name->name, archives->plan->model->label);
    uint64_t bytes = (uint64_t)shape_elements(&tensor->shape) * tensor->dtype->size;
    int64_t rows = bytes > CHUNK_BYTES || sections > 1 ? tensor->shape.size[0] : 1;
    int64_t section = MAX(rows / sections, 1);
    int64_t step = (section - 1) / (int64_t)(bytes / (uint64_t)sections / CHUNK_BYTES + 1) + 1;
    for (int64_t row = 0, count; row < rows; row += count) {
        count = MIN(MIN(step, section - row % section), rows - row);
        const Logical *chunk = rows > 1 ? logical_narrow(arena, tensor, 0, row, count) : tensor;
        const Archive *archive =
            store(archives, (Archive){chunk, .axes = {name->axes, alias ? alias->axes : -1}});
        mention(archives, name, tensor, (Mention){.first_row = row, .archive = archive});
        if (alias)
            mention(archives, alias, tensor,
                    (Mention){.first_row = row, .archive = archive, .is_alias = true});
    }
}

void archives_add_object(Archives *archives, const EntryName *name, const EntryName *alias, Object *object)
{
    const Archive *archive = map_get_at(&archives->by_object, object);
    if (!archive) {
        archive = store(archives, (Archive){.object = object});
        map_set_at(archives->plan->arena, &archives->by_object, object, (void *)archive);
    }
    mention(archives, name, NULL, (Mention){.archive = archive});
    if (alias)
        mention(archives, alias, NULL, (Mention){.archive = archive});
}

/* ---- The files ---- */

/* "3.5", or `alone` for no numbers. */
static const char *dotted(Arena *arena, const int64_t *numbers, int count, const char *alone)
{
    return !count       ? alone
           : count == 1 ? arena_printf(arena, "%" PRId64, numbers[0])
                        : arena_printf(arena, "%" PRId64 ".%" PRId64, numbers[0], numbers[1]);
}

/* Each object has an entry of its own, and the chunks of a stack of tensors share one. */
static DcpEntry new_entry(Arena *arena, const Mention *first)
{
    const Listing *listing = first->listing;
    if (listing->example)
        return (DcpEntry){listing->name, .dtype = listing->example->dtype,
                          .shape = in_stack(&listing->example->shape, listing->axes, listing->items)};
    return (DcpEntry){.name = arena_printf(arena, "%s/shard_%s_%s", listing->name,
                                           dotted(arena, first->index, listing->axes, "0"),
                                           dotted(arena, listing->items, listing->axes, "1"))};
}

static DcpChunk chunk_of(Arena *arena, const Mention *entry)
{
    const Archive *archive = entry->archive;
    DcpChunk chunk = {
        .file = archive->file, .offset = archive->offset, .length = archive->lengths[entry->is_alias]};
    if (!archive->rows)
        return chunk;
    int axes = entry->listing->axes;
    Shape start = in_stack(&(Shape){archive->rows->shape.axes, {entry->first_row}}, axes, entry->index);
    Shape size = in_stack(&archive->rows->shape, axes, NULL);
    chunk.start = arena_copy(arena, start.size, (size_t)start.axes * sizeof *start.size);
    chunk.size = arena_copy(arena, size.size, (size_t)size.axes * sizeof *size.size);
    return chunk;
}

static const Recipe *build_metadata(Arena *arena, const VirtualFile *file)
{
    const Archives *archives = file->subject;
    Arena *scratch = arena_child(arena);
    size_t *ends = NEW_ARRAY(scratch, size_t, archives->listing_count); /* one past each listing's entry */
    DcpEntries entries = {0};
    FOR_EACH(entry, archives->mentions) {
        size_t *end = &ends[entry->listing->number];
        if (!*end || !entry->listing->example) {
            PUSH(scratch, entries, new_entry(scratch, entry));
            *end = entries.count;
        }
        PUSH(scratch, entries.items[*end - 1].chunks, chunk_of(scratch, entry));
    }
    const Recipe *bytes = dcp_write_metadata(arena, &entries);
    arena_clear(scratch);
    return bytes;
}

static const Recipe *build_file(Arena *arena, const VirtualFile *file)
{
    const ArchiveFile *held = file->subject;
    const Recipe **parts = NEW_ARRAY(arena, const Recipe *, held->count);
    uint64_t first_size;
    for (size_t i = 0; i < held->count; i++)
        parts[i] =
            lay_out(arena, held->items[i], held->items[i]->rows, !file->plan->options->no_crc, &first_size);
    return recipe_concat(arena, parts, held->count);
}

void archives_finish(Archives *archives)
{
    Plan *plan = archives->plan;
    FOR_EACH(file, archives->files)
        plan_add_shard(plan, (*file)->items[0]->file, build_file, *file, 0);
    plan_add(plan, (VirtualFile){.path = ".metadata", .build = build_metadata, .subject = archives});
}

/* Which tag a folder's trackers name. */
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>

#include "reshard/format/torch.h"
#include "reshard/tree/tree.h"

enum { MAX_TEXT_SIZE = 1024 };

static bool has_name(const Folder *folder, const char *name, NameKind kind)
{
    return folder_name(folder, name) && folder_name(folder, name)->kind == kind;
}

/* The tag, without the byte order mark and white space that editors add. */
static const char *read_text(Arena *arena, const Recipe *file, const char *path)
{
    if (recipe_size(file) > MAX_TEXT_SIZE)
        refuse("%s is too long to be a tracker; it should hold just the name of the newest tag", path);
    char *text = recipe_load(arena, file);
    if (strlen(text) != recipe_size(file))
        refuse("%s is not plain text; save it as UTF-8 with just the name of the newest tag", path);
    if (!strncmp(text, "\xef\xbb\xbf", 3))
        text += 3;
    while (isspace((unsigned char)*text))
        text++;
    for (char *end = text + strlen(text); end > text && (isspace((unsigned char)end[-1]) || end[-1] == '/');)
        *--end = '\0';
    if (!strncmp(text, "./", 2))
        text += 2;
    if (!*text)
        refuse("%s is empty; write the name of the newest tag in it, or give the tag's folder as the source",
               path);
    return text;
}

static uint64_t read_count(Arena *arena, const Object *state, const char *key, const char *path)
{
    const Tensor *tensor = object_as_tensor(object_get(state, key));
    uint64_t count = 0;
    if (!tensor || shape_elements(tensor->shape) != 1 || tensor->dtype->floating ||
        tensor->dtype->size > sizeof count)
        refuse("%s has no \"%s\" that is a tensor of one integer; restore the file, or remove it so that the "
               "text tracker counts",
               path, key);
    const char *storage = recipe_load(arena, tensor->storage->data);
    memcpy(&count, storage + (size_t)tensor->offset * tensor->dtype->size, tensor->dtype->size);
    return count;
}

/* Megatron's TrainState, a dict of tensors. Those of older Megatron-Bridge have no "release". */
static const char *read_train_state(Arena *arena, const Recipe *file, const char *path)
{
    const Object *state = torch_read(arena, file, path).root;
    uint64_t step = read_count(arena, state, "step", path);
    if (object_get(state, "release") && read_count(arena, state, "release", path))
        return "release";
    return arena_printf(arena, "iter_%07" PRIu64, step);
}

/* Megatron reads its tracker with int(), and writes the number out again with seven digits; SAT with none. */
static const char *iteration_folder(Arena *arena, const Folder *folder, const char *digits)
{
    unsigned long long iteration = strtoull(digits, NULL, 10);
    const char *names[] = {arena_printf(arena, "iter_%07llu", iteration), digits,
                           arena_printf(arena, "%llu", iteration)};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (has_name(folder, names[i], NAME_FOLDER))
            return names[i];
    return NULL;
}

static const char *tag_named_by(Arena *arena, const Folder *folder, int tracker)
{
    const char *path = path_join(arena, folder->path, tracker_names[tracker]);
    const Recipe *file = recipe_source(arena, source_open(arena, path, path));
    const char *tag = (tracker == TRACKER_TRAIN_STATE ? read_train_state : read_text)(arena, file, path);
    bool is_number = strspn(tag, "0123456789") == strlen(tag);
    const char *iteration = is_number ? iteration_folder(arena, folder, tag) : NULL;
    if (iteration && tracker == TRACKER_ITERATION)
        return iteration;
    if (has_name(folder, arena_copy(arena, tag, strcspn(tag, "/")), NAME_FOLDER) && !strstr(tag, ".."))
        return tag;
    if (iteration)
        return iteration;
    /* Megatron on DeepSpeed writes both trackers, and only DeepSpeed's names the folder. */
    if (is_number && tracker == TRACKER_ITERATION &&
        has_name(folder, tracker_names[TRACKER_LATEST], NAME_FILE))
        return tag_named_by(arena, folder, TRACKER_LATEST);
    const char *verl_step = arena_printf(arena, "global_step_%s", tag);
    if (is_number && tracker == TRACKER_ITERATION && has_name(folder, verl_step, NAME_FOLDER))
        return verl_step;
    refuse("%s%s names the tag \"%s\", but there is no such folder beside it; restore the tag, or fix the "
           "tracker",
           folder->label, tracker_names[tracker], tag);
}

const char *tree_tracked_tag(Arena *arena, const Folder *folder)
{
    for (int tracker = 0; tracker < TRACKER_COUNT; tracker++)
        if (has_name(folder, tracker_names[tracker], NAME_FILE))
            return tag_named_by(arena, folder, tracker);
    return NULL;
}

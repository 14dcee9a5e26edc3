/* From files to bytes served. The input is a list of options, then a source tree:
 *
 *     mp=3,dtype=bf16 SEPARATOR tag/name \n content SEPARATOR tag/name \n content ...
 */
#include <fcntl.h>
#include <unistd.h>

#include "reshard/rules/catalog.h"
#include "tests/faults/view_digest.h"
#include "tests/fuzz/harness.h"

/* Shapes may promise any number of bytes, and work goes with the bytes: so only each file's ends are read. */
enum { EDGE = 32 << 10, MOST_FILES = 32, MOST_RANKS = 8 };

static const char SEPARATOR[] = "\n==> ";
static const char NAME_CHARACTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";

/* A fresh file is otherwise waited for, until its times can show a further write. */
int __wrap_nanosleep(const struct timespec *wait, struct timespec *left);
int __wrap_nanosleep(const struct timespec *wait, struct timespec *left)
{
    (void)wait;
    (void)left;
    return 0;
}

/* Loading the built-in families takes far longer than the rest of a run, and always gives the same. */
const Catalog *__real_catalog_load(Arena *arena, const char *rules, const char *family);
const Catalog *__wrap_catalog_load(Arena *arena, const char *rules, const char *family);
const Catalog *__wrap_catalog_load(Arena *arena, const char *rules, const char *family)
{
    static Arena *lasting;
    static const Catalog *built_in;
    if (rules || family)
        return __real_catalog_load(arena, rules, family);
    if (!built_in) {
        lasting = arena_new();
        built_in = __real_catalog_load(lasting, NULL, NULL);
    }
    return built_in;
}

static const char *section_end(const char *from, const char *end)
{
    const char *next = memmem(from, (size_t)(end - from), SEPARATOR, strlen(SEPARATOR));
    return next ? next : end;
}

static void write_section(Arena *arena, const char *folder, const char *from, const char *end)
{
    const char *section = arena_copy(arena, from, (size_t)(end - from));
    size_t length = strspn(section, NAME_CHARACTERS);
    char *path = arena_printf(arena, "%s/%.*s", folder, (int)length, section);
    if (section[length] != '\n' || strstr(path, ".."))
        refuse("not a file of the source");
    for (char *slash = strchr(path + strlen(folder) + 1, '/'); slash; slash = strchr(slash + 1, '/'))
        mkdir(arena_copy(arena, path, (size_t)(slash - path)), 0700);
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    size_t size = (size_t)(end - from) - length - 1;
    if (fd >= 0)
        require(write(fd, section + length + 1, size) == (ssize_t)size && close(fd) == 0,
                "cannot write a file");
}

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    const char *end = bytes + size;
    const char *next = section_end(bytes, end);
    Options options = {0};
    options_parse(arena, &options, arena_copy(arena, bytes, (size_t)(next - bytes)));
    options_finish(&options);
    const View *view = &options.view;
    if (options.source.rules || view->mp > MOST_RANKS || view->dp > MOST_RANKS)
        refuse("reads a file outside the input, or takes long");
    options.no_crc = true;

    const char *folder = scratch_folder(arena);
    for (int count = 0; next < end && count < MOST_FILES; count++) {
        const char *from = next + strlen(SEPARATOR);
        next = section_end(from, end);
        write_section(arena, folder, from, next);
    }

    static Runtime *runtime;
    Error error;
    if (!runtime)
        runtime = runtime_open(&(RuntimeOptions){.device = "cpu", .cache = CACHE_OFF}, &error);
    Engine *engine = engine_open(folder, &options, &error);
    if (!engine && options.source.family)
        refuse_with(&error);
    require(runtime && engine, "cannot start");
    uint32_t crc;
    view_digest(engine, runtime, view, EDGE, &crc, &error);
    runtime_flush(runtime);
    engine_close(engine);
}

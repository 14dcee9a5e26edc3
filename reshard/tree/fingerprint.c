/* What the processes of one command compare, on any node, to see that they work on the same view. */
#include "reshard/tree/tree.h"

enum { END_SIZE = 16 << 10 };

static void mix(uint64_t *digest, const void *bytes, size_t size)
{
    uint64_t state[] = {*digest, hash_bytes(bytes, size)};
    *digest = hash_bytes(state, sizeof state);
}

static void mix_text(uint64_t *digest, const char *text)
{
    mix(digest, text ? text : "", text ? strlen(text) : 0);
}

/* Device and inode numbers differ between nodes. The ends of a torch.save file hold its records' CRCs. */
static void mix_source(Arena *arena, Fingerprint *fingerprint, Source *source)
{
    const Recipe *file = recipe_source(arena, source);
    char ends[2 * END_SIZE];
    uint64_t size = recipe_size(file);
    if (size <= sizeof ends) {
        recipe_fetch(file, 0, (size_t)size, ends);
        mix(&fingerprint->content, ends, (size_t)size);
        return;
    }
    recipe_fetch(file, 0, END_SIZE, ends);
    recipe_fetch(file, size - END_SIZE, END_SIZE, ends + END_SIZE);
    mix(&fingerprint->content, ends, sizeof ends);
    mix(&fingerprint->content, &size, sizeof size);
    const struct stat *status = source_stat(source);
    int64_t times[] = {status->st_mtim.tv_sec, status->st_mtim.tv_nsec, status->st_ctim.tv_sec,
                       status->st_ctim.tv_nsec};
    mix(&fingerprint->copy, times, sizeof times);
}

static void mix_options(const Request *request, uint64_t *digest)
{
    Arena *arena = request->arena;
    const Site *site = &request->engine->site;
    const SourceOptions *source = &site->options->source;
    char view[VIEW_NAME_SIZE];
    view_name(request->view, view);
    const char *texts[] = {site_only_name(site, site->root), view, source->family, source->qkv};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        mix_text(digest, texts[i]);
    int64_t numbers[] = {source->heads,          source->kv_heads, source->vocab,
                         source->vocab_multiple, source->replicas, source->replicate_unknown,
                         site->options->no_crc};
    mix(digest, numbers, sizeof numbers);
    FOR_EACH(name, source->ignored)
        mix_text(digest, *name);
    struct stat status;
    bool is_folder = source->config && !stat(source->config, &status) && S_ISDIR(status.st_mode);
    const char *files[] = {source->rules,
                           is_folder ? path_join(arena, source->config, "config.json") : source->config};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        const Recipe *file = files[i] ? recipe_source(arena, source_open(arena, files[i], files[i])) : NULL;
        mix(digest, file ? recipe_load(arena, file) : "", file ? (size_t)recipe_size(file) : 0);
    }
}

void tree_fingerprint(Request *request, const char *path, Fingerprint *fingerprint)
{
    if (!*path) {
        mix_options(request, &fingerprint->content);
        mix_text(&fingerprint->copy, request->engine->site.root);
        return;
    }
    PathEnd end = tree_resolve(request, path);
    if (end.virtual) {
        FOR_EACH(source, end.presentation->folder->sources)
            mix_source(request->arena, fingerprint, *source);
        return;
    }
    const char *passed = path_join(request->arena, end.scan.folder->path, end.name->name);
    mix_source(request->arena, fingerprint, source_open(request->arena, passed, passed));
}

/* Which save a view's file is made from. */
#include <errno.h>
#include <stdio.h>

#include "reshard/tree/tree.h"

void tree_origin(const Request *request, const PathEnd *end, Origin *origin)
{
    *origin = (Origin){0};
    if (!end->virtual || end->virtual->is_folder)
        return;
    const Folder *folder = end->presentation->folder;
    const char *home = end->scan.folder->relative;
    origin->tag = folder->relative;
    origin->follows_newest = strcmp(home, origin->tag) != 0;
    origin->is_stand_in = path_is_above(end->virtual->path);
    origin->version = end->presentation->version;
    snprintf(origin->home, sizeof origin->home, "%s", home);
    snprintf(origin->shards_in, sizeof origin->shards_in, "%s",
             path_join(request->arena, home, end->presentation->shards_in));
    origin->shard = end->virtual->shard;
    origin->shard_count = end->presentation->shard_count;
}

bool origin_path_in_tag(const Origin *origin, const char *path, char out[PATH_MAX], Error *error)
{
    const char *rest = path + strlen(origin->home);
    rest += *rest == '/';
    return snprintf(out, PATH_MAX, "%s%s%s", origin->tag, *origin->tag && *rest ? "/" : "", rest) <
               PATH_MAX ||
           error_set(error, ENAMETOOLONG, "the path of %.255s is too long", rest);
}

#include "reshard/format/text/yaml.h"
#include "tests/fuzz/harness.h"

/* An edit reads its result back, and may refuse it. */
void fuzz(Arena *arena, const char *bytes, size_t size)
{
    Yaml yaml = yaml_read(arena, bytes, size, "input");
    if (!object_is_mapping(yaml.root) || !yaml.root->members.count)
        return;
    Object *changes = object_container(arena, OBJECT_DICT);
    object_put(arena, changes, yaml.root->members.items[0].key, object_int(arena, 4));
    object_set(arena, changes, "added", object_int(arena, 8));
    yaml_edit(arena, &yaml, changes);
}

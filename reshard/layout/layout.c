#include "reshard/layout/layout.h"

#include "reshard/family/pattern.h"
#include "reshard/layout/distributed.h"
#include "reshard/layout/megatron.h"
#include "reshard/layout/pipeline.h"

/* A layout comes before any that would take some of its files for a whole checkpoint. */
static const Layout *const layouts[] = {
    &inference_layout, &pipeline_layout,    &zero3_layout, &ranks_layout,
    &megatron_layout,  &distributed_layout, &hf_layout,
};

/* Passed through, such a file would sit among the view's shards at the source's size. */
static const char *const shard_like[] = {
    "*mp_rank_{rank}*.(pt|pth)",
    "mp_rank_{rank}",
    "mp_rank_{rank}_{stage}",
    "mp_rank_{rank}_{stage}_{expert}",
    "layer_{layer}-*model_states.pt",
    "consolidated.{rank}.pth",
    "*.distcp",
};

const Layout *layout_named(const char *name)
{
    /* Of those that share a name, the general one comes last. */
    for (size_t i = COUNT_OF(layouts); i-- > 0;)
        if (!strcmp(layouts[i]->name, name))
            return layouts[i];
    return NULL;
}

void layouts_find(Folder *folder)
{
    for (size_t i = 0; i < COUNT_OF(layouts) && !folder->checkpoints.count; i++)
        layouts[i]->find(folder);
}

static bool is_stray_shard(const Name *name)
{
    /* Hidden files are the leftovers of editors, downloads and other systems. */
    if (name->claimed || name->name[0] == '.')
        return false;
    for (size_t i = 0; i < COUNT_OF(shard_like); i++)
        if (pattern_match(shard_like[i], name->name, NULL))
            return true;
    return false;
}

void layouts_read(Folder *folder)
{
    FOR_EACH(checkpoint, folder->checkpoints)
        (*checkpoint)->layout->read(*checkpoint);
    const Family *chosen = folder->site->catalog->chosen;
    FOR_EACH(name, folder->names)
        if (is_stray_shard(name))
            refuse("%s%s looks like a shard, but is no part of a checkpoint %s%s; restore the files that go "
                   "with it, "
                   "move it away, or name its pattern under \"shards\" in rules=FILE",
                   folder->label, name->name, chosen ? "of the family " : "that ckptfs knows",
                   chosen ? chosen->name : "");
}

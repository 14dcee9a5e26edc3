#include "reshard/layout/layout.h"

#include "reshard/family/pattern.h"
#include "reshard/layout/distributed.h"
#include "reshard/layout/megatron.h"
#include "reshard/layout/pipeline.h"
#include "reshard/scan/descriptor.h"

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

/* Passed through, it would name files that the view lacks, or only some of its ranks. */
static void refuse_stray_descriptor(Folder *folder)
{
    const Checkpoint *first = folder->checkpoints.count ? folder->checkpoints.items[0] : NULL;
    if (!first || first->descriptor || first->layout == &ranks_layout) /* which takes any that there is */
        return;
    const Descriptor *descriptor = descriptor_find(folder);
    for (size_t i = 0; descriptor && i < descriptor->shards.count; i++) {
        const Name *name = folder_name(folder, descriptor->shards.items[i]);
        if (name && name->claimed)
            refuse("%s%s lists %s, which is part of a %s checkpoint; DeepSpeed loads none through a "
                   "descriptor, so move the descriptor away",
                   folder->label, descriptor->file, name->name, first->family->name);
    }
}

void layouts_read(Folder *folder)
{
    FOR_EACH(checkpoint, folder->checkpoints)
        (*checkpoint)->layout->read(*checkpoint);
    refuse_stray_descriptor(folder);
    const Family *chosen = folder->site->catalog->chosen;
    FOR_EACH(name, folder->names)
        if (is_stray_shard(name))
            refuse("%s%s looks like a shard, but is no part of a checkpoint %s%s; restore the files that go "
                   "with it, "
                   "move it away, or name its pattern under \"shards\" in rules=FILE",
                   folder->label, name->name, chosen ? "of the family " : "that ckptfs knows",
                   chosen ? chosen->name : "");
}

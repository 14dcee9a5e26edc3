/* A state dict of whole tensors, as torch.distributed.checkpoint.save would write it. */
#include "reshard/layout/dcp/archives.h"
#include "reshard/layout/dcp/distributed.h"

static void add_plain_files(Plan *plan)
{
    if (plan->view.quant)
        refuse("%s: a distributed checkpoint cannot express quant=; leave that option out",
               plan->model->label);
    Archives *archives = archives_begin(plan);
    FOR_EACH(param, plan->model->params)
        if ((*param)->value.whole)
            archives_add_tensor(archives, &(EntryName){.name = (*param)->name}, NULL,
                                plan_whole(plan->arena, plan, *param, NULL), 1);
    archives_finish(archives);
}

const Writer distributed_writer = {"distributed", add_plain_files, .codecs = CODEC_FOR_SHARDS};

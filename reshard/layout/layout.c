#include "reshard/layout/layout.h"

#include "reshard/base/pattern.h"
#include "reshard/descriptor/descriptor.h"
#include "reshard/layout/dcp/distributed.h"
#include "reshard/layout/file/file.h"
#include "reshard/layout/fsdp/fsdp.h"
#include "reshard/layout/gguf/gguf.h"
#include "reshard/layout/hf/hf.h"
#include "reshard/layout/megatron/megatron.h"
#include "reshard/layout/peft/peft.h"
#include "reshard/layout/pipeline/pipeline.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/layout/zero3/zero3.h"
#include "reshard/model/masters.h"
#include "reshard/model/tokenizer.h"

/* A reader comes before any that would take some of its files for a whole checkpoint. Fallbacks come last. */
static const Reader *const readers[] = {
    &file_reader,     &inference_reader,   &pipeline_reader, &zero3_reader, &ranks_reader,
    &megatron_reader, &distributed_reader, &peft_reader,     &hf_reader,    &fsdp_reader,
};

static const Writer *const writers[] = {
    &inference_writer, &pipeline_writer, &zero3_writer,      &ranks_writer,       &megatron_writer,
    &fsdp_writer,      &hf_writer,       &torch_dist_writer, &distributed_writer, &gguf_writer,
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

/* The optimizer's state as transformers' Trainer, accelerate and verl save it beside a model. */
static const char *const optimizer_like[] = {
    "optimizer.(pt|bin)",
    "optimizer_{n}(|.bin)",
    "rank{rank}-of-{ranks}-optimizer.pt",
    "optim_world_size_{ranks}_rank_{rank}.pt",
};

static bool is_like(const char *const *patterns, size_t count, const char *name)
{
    return pattern_match_any(&(Strings){(const char **)patterns, count, count}, name, NULL);
}

const Writer *writer_named(const char *name)
{
    for (size_t i = 0; name && i < COUNT_OF(writers); i++)
        if (!strcmp(writers[i]->name, name))
            return writers[i];
    return NULL;
}

const Writer *writer_for(Plan *plan, const char *name)
{
    const Writer *writer = writer_named(name);
    if (!writer)
        refuse("ckptfs cannot write the layout %s", name);
    if (plan->view.format && !writer->format)
        refuse("%s: format= is for a view in Megatron-LM's layout; give as=megatron too, or leave it out",
               plan->source->label);
    for (size_t i = 0; plan->view.format && i < COUNT_OF(writers); i++)
        if (writers[i]->format == plan->view.format)
            writer = writers[i];
    if (writer->joins)
        plan->view.format = writer->format;
    return writer;
}

void layouts_doubt_rules(Arena *arena, const Site *site, Doubts *doubts)
{
    const Catalog *catalog = site->catalog;
    const char *layout = (catalog->own ? catalog->own : catalog->any)->layout;
    Strings known = {0};
    Buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(readers); i++)
        if (!strings_contain(&known, readers[i]->layout)) {
            PUSH(arena, known, readers[i]->layout);
            buffer_printf(arena, &names, " %s", readers[i]->layout);
        }
    if (layout && !strings_contain(&known, layout))
        doubts_add(arena, doubts,
                   "%s names the layout \"%s\", which no reader has; the "
                   "layouts are:%s",
                   site->options->source.rules, layout, names.items);
}

Needs layouts_needs(const Site *site, const View *view)
{
    const Family *target = catalog_find_target(site->catalog, view->as);
    bool keeps_names = !*view->as || (target && target->target.keeps_names);
    bool changes_numbers = view->quant ? view->quant->use == CODEC_FOR_HF : view->dtype != NULL;
    bool is_whole = view->mp <= 1 && view->pp <= 1 && view->ep <= 1;
    const Writer *writer = target ? writer_named(target->layout) : NULL;
    bool is_standalone = writer && writer->is_standalone;
    return (Needs){
        .master_weights = view->master_weights,
        .merged_lora = view->merged_lora,
        .description = *view->as || view->format == VIEW_TORCH_DIST,
        .any_model = (keeps_names && changes_numbers && is_whole) || view->merged_lora || is_standalone,
        .tensors_only = *view->as != '\0',
        .tokenizer = is_standalone,
        .floats = view->dtype || view->quant || view->merged_lora || !keeps_names,
        .float_type = view->dtype,
    };
}

void layouts_find(Folder *folder)
{
    for (size_t i = 0; i < COUNT_OF(readers) && !folder->checkpoints.count; i++)
        readers[i]->find(folder);
}

bool layouts_has_fallback(const Folder *folder)
{
    for (size_t i = 0; i < COUNT_OF(readers); i++)
        if (readers[i]->is_fallback_in && readers[i]->is_fallback_in(folder))
            return true;
    return false;
}

/* The later readers take the more common folders, so their reasons come first. */
void layouts_refuse_passed_over(const Folder *folder)
{
    for (size_t i = COUNT_OF(readers); i-- > 0;)
        if (readers[i]->refuse_passed_over)
            readers[i]->refuse_passed_over(folder);
}

static bool is_stray_shard(const Name *name)
{
    /* Hidden files are the leftovers of editors, downloads and other systems. */
    return !name->claimed && name->name[0] != '.' && is_like(shard_like, COUNT_OF(shard_like), name->name);
}

/* The folder is read a second time, so that the view's own scan is like any other without the optimizer. */
static void take_master_weights(Folder *folder)
{
    Folder *trained = folder_list(folder->arena, folder->site, folder->path, folder->relative);
    trained->with_optimizer = true;
    trained->needs.any_model = folder->needs.any_model;
    layouts_find(trained);
    layouts_read(trained);
    if (trained->checkpoints.count != folder->checkpoints.count)
        refuse("%s changed while it was being read; try again", folder->label);
    folder_adopt(folder, trained, &(Resolved){0});
    for (size_t i = 0; i < folder->checkpoints.count; i++)
        model_take_masters(folder->arena, &folder->checkpoints.items[i]->model,
                           &trained->checkpoints.items[i]->model);
}

/* Views of any target share a scan, so it opens what each writer's Resumer needs. */
static void open_for_resumers(Checkpoint *checkpoint)
{
    for (size_t i = 0; i < COUNT_OF(writers); i++)
        if (writers[i]->resumer)
            writers[i]->resumer->open(checkpoint);
}

void layouts_read(Folder *folder)
{
    FOR_EACH(checkpoint, folder->checkpoints) {
        (*checkpoint)->reader->read(*checkpoint);
        checkpoint_doubt(*checkpoint);
    }
    if (folder->needs.master_weights && folder->checkpoints.count)
        take_master_weights(folder);
    if (folder->needs.merged_lora)
        peft_merge(folder);
    FOR_EACH(checkpoint, folder->checkpoints) {
        if (folder->needs.tokenizer)
            tokenizer_open(*checkpoint);
        if (folder->needs.tensors_only && folder->with_optimizer)
            open_for_resumers(*checkpoint);
    }
    descriptor_check(folder);
    FOR_EACH(name, folder->names)
        name->claimed |=
            !folder->with_optimizer && is_like(optimizer_like, COUNT_OF(optimizer_like), name->name);
    const Family *chosen = folder->site->catalog->chosen;
    FOR_EACH(name, folder->names)
        if (is_stray_shard(name))
            refuse("%s%s looks like a shard, but is no part of a checkpoint %s%s; restore the files that go "
                   "with it, move it away, or name its pattern under \"shards\" in rules=FILE",
                   folder->label, name->name, chosen ? "of the family " : "that ckptfs knows",
                   chosen ? chosen->name : "");
}

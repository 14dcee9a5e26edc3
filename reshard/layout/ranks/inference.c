/* The checkpoints of DeepSpeed's inference engine, which a descriptor of type "bloom" or "ds_model" lists.
 * Some files hold whole tensors, whatever the size; the others come in sets of one file a rank.
 */
#include "reshard/descriptor/descriptor.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/plan/builder.h"
#include "reshard/plan/taken.h"

/* By the address of a param that was saved as [weight, scale]: each rank's scale. */
typedef Map Scales;

static void find_inference(Folder *folder)
{
    const Descriptor *descriptor = descriptor_find(folder);
    if (!descriptor || !descriptor->is_inference)
        return;
    Checkpoint *checkpoint = checkpoint_add(folder, &inference_reader, NEW(folder->arena, Scales));
    checkpoint->model.templates.descriptor = descriptor;
    checkpoint->model.sizes.mp = descriptor->ranks;
    object_set(folder->arena, checkpoint->model.given, "descriptor_type",
               object_get(descriptor->json, "type"));
    FOR_EACH(file, descriptor->shards)
        folder_claim(folder, *file);
    FOR_EACH(file, descriptor->whole)
        folder_claim(folder, *file);
}

/* ---- Reading ---- */

static bool is_scaled(const Object *entry)
{
    return entry->kind == OBJECT_LIST && entry->items.count == 2 && object_as_tensor(entry->items.items[0]) &&
           object_as_tensor(entry->items.items[1]);
}

/* The engine pairs a weight with a scale even if it is not quantized; that one holds nothing. */
static void unpair(Arena *arena, Scales *by_param, Param *param)
{
    for (int rank = 0; rank < param->ranks; rank++)
        if (!is_scaled(param->stored[rank]))
            return;
    Object **scales = NEW_ARRAY(arena, Object *, (size_t)param->ranks);
    param->value.pieces = NEW_ARRAY(arena, const Logical *, (size_t)param->ranks);
    for (int rank = 0; rank < param->ranks; rank++) {
        scales[rank] = param->stored[rank]->items.items[1];
        param->stored[rank] = param->stored[rank]->items.items[0];
        param->value.pieces[rank] = logical_stored(arena, object_as_tensor(param->stored[rank]));
    }
    map_set_at(arena, by_param, param, (void *)scales);
}

static void read_inference(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const Descriptor *descriptor = checkpoint->model.templates.descriptor;
    for (size_t first = 0; first < descriptor->shards.count; first += (size_t)descriptor->ranks)
        model_add_weights(arena, &checkpoint->model,
                          checkpoint_open(checkpoint, descriptor->shards.items + first, descriptor->ranks),
                          NULL, "");
    FOR_EACH(file, descriptor->whole)
        model_add_weights(arena, &checkpoint->model, checkpoint_open(checkpoint, file, 1), NULL, "whole.");
    FOR_EACH(param, checkpoint->model.params)
        unpair(arena, checkpoint->model.templates.own, *param);
    checkpoint_identify(checkpoint);
    checkpoint_join(checkpoint);
}

/* ---- Writing ---- */

static const Recipe *build_shard(Arena *arena, const VirtualFile *file)
{
    const ShardSet *set = file->subject;
    const Scales *by_param = file->plan->model->templates.own;
    Builder *builder = builder_begin(arena, file->plan, set, file->place.mp);
    Object *weights = builder_weights(builder, NULL);
    FOR_EACH(entry, set->params) {
        const Param *param = *entry;
        builder_put(builder, weights, param, NULL);
        Object *const *scales = map_get_at(by_param, param);
        if (!scales || param->nest.count)
            continue;
        const Object *scale = scales[source_rank(builder->rank, file->plan->sizes.mp, param->ranks)];
        Object *pair = object_container(arena, OBJECT_LIST);
        object_append(arena, pair, object_get(weights, param->key));
        object_append(arena, pair, object_clone(builder->objects, scale, &builder->copies));
        object_set(arena, weights, param->key, pair);
    }
    return builder_finish(builder);
}

static const char *add_shard(Plan *plan, const ShardSet *set, const char *name, int rank)
{
    plan_add_shard(plan, name, build_shard, set, rank);
    return path_join(plan->arena, plan->location, name);
}

static void add_inference_files(Plan *plan)
{
    Arena *arena = plan->arena;
    const Model *model = plan->model;
    const Descriptor *descriptor = model->templates.descriptor;
    option_take(plan, KEY_MP);
    if (plan->view.quant)
        refuse("%s: DeepSpeed's inference engine quantizes as it loads, and cannot read what quant= writes; "
               "leave that option out",
               model->label);

    Strings shards = {0};
    Strings whole = {0};
    size_t cut_sets = model->templates.sets.count - descriptor->whole.count;
    for (size_t set = 0; set < cut_sets; set++)
        for (int rank = 0; rank < plan->sizes.mp; rank++)
            PUSH(arena, shards,
                 add_shard(plan, model->templates.sets.items[set],
                           arena_printf(arena, "tp_%02d_%02zu.pt", rank, set), rank));
    for (size_t i = 0; i < descriptor->whole.count; i++)
        PUSH(arena, whole,
             add_shard(plan, model->templates.sets.items[cut_sets + i], path_base(descriptor->whole.items[i]),
                       0));

    descriptor_add_files(plan, &shards, &whole);
}

const Writer inference_writer = {"inference", add_inference_files, .codecs = CODEC_FOR_SHARDS};

const Reader inference_reader = {.layout = "inference", .find = find_inference, .read = read_inference};

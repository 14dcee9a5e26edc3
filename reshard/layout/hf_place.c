#include "reshard/format/safetensors.h"
#include "reshard/layout/hf.h"
#include "reshard/view/rewrite.h"
#include "reshard/view/writer.h"

/* A file holds more only if one tensor does. */
static const uint64_t MAX_FILE_BYTES = 5000000000;

/* ---- One file a rank ---- */

static const Recipe *build_rank(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    Object *root = object_container(arena, OBJECT_DICT);
    object_set(arena, root, "module", object_ordered_dict(arena));
    object_set(arena, root, "mp_world_size", object_int(arena, plan->sizes.mp));
    object_set(arena, root, "dp_world_size", object_int(arena, plan->sizes.dp));
    Writer *writer = writer_begin(arena, plan, shard_set_of(arena, root, file->path), file->place.mp);
    Object *weights = writer_weights(writer, "module");
    FOR_EACH(param, plan->checkpoint->model.params)
        writer_put(writer, weights, *param, NULL);
    return writer_finish(writer);
}

static void place_rank_files(Plan *plan)
{
    for (int rank = 0; rank < plan->sizes.mp; rank++)
        plan_add(plan, (VirtualFile){.path = arena_printf(plan->arena, "mp_rank_%02d_model_states.pt", rank),
                                     .build = build_rank,
                                     .place = {.mp = rank},
                                     .rank = arena_printf(plan->arena, "mp=%d", rank)});
}

/* ---- Safetensors ---- */

static const Recipe *build_safetensors(Arena *arena, const VirtualFile *file)
{
    Object *tensors = object_container(arena, OBJECT_DICT);
    FOR_EACH(param, *(const Params *)file->subject)
        object_set(arena, tensors, (*param)->name,
                   logical_object(arena, plan_piece(arena, file->plan, *param, 0)));
    return safetensors_write(arena, tensors);
}

static uint64_t bytes_in_view(const Plan *plan, const Param *param)
{
    const DType *dtype = param->whole->dtype;
    return (uint64_t)shape_elements(&param->whole->shape) *
           (plan->view.dtype && dtype->floating ? plan->view.dtype : dtype)->size;
}

typedef VECTOR(Params) Batches;

/* Returns the bytes of all of them. */
static uint64_t fill_batches(const Plan *plan, Batches *batches)
{
    uint64_t total = 0;
    uint64_t filled = 0;
    FOR_EACH(entry, plan->checkpoint->model.params) {
        Param *param = *entry;
        if (!param->whole)
            refuse("%s of %s is not a tensor, so safetensors cannot hold it", param->name, param->files[0]);
        if (plan->cuts[param->index].resize)
            refuse("Hugging Face's files hold no vocabulary padding; leave out vocab_multiple=");
        uint64_t size = bytes_in_view(plan, param);
        if (!batches->count || filled + size > MAX_FILE_BYTES) {
            PUSH(plan->arena, *batches, (Params){0});
            filled = 0;
        }
        PUSH(plan->arena, batches->items[batches->count - 1], param);
        filled += size;
        total += size;
    }
    return total;
}

static void place_safetensors(Plan *plan)
{
    Arena *arena = plan->arena;
    if (plan->view.quant)
        refuse("Hugging Face's files cannot express quant=; give mp= without as=hf, or leave it out");
    Batches batches = {0};
    Object *metadata = object_container(arena, OBJECT_DICT);
    object_set(arena, metadata, "total_size", object_int(arena, (int64_t)fill_batches(plan, &batches)));

    Object *weight_map = object_container(arena, OBJECT_DICT);
    for (size_t i = 0; i < batches.count; i++) {
        const char *name = batches.count == 1 ? "model.safetensors"
                                              : arena_printf(arena, "model-%05zu-of-%05zu.safetensors", i + 1,
                                                             batches.count);
        plan_add(plan,
                 (VirtualFile){
                     .path = name, .build = build_safetensors, .subject = &batches.items[i], .rank = "mp=0"});
        FOR_EACH(param, batches.items[i])
            object_set(arena, weight_map, (*param)->name, object_string(arena, name));
    }
    if (batches.count > 1) {
        Object *index = object_container(arena, OBJECT_DICT);
        object_set(arena, index, "metadata", metadata);
        object_set(arena, index, "weight_map", weight_map);
        plan_add_json(plan, "model.safetensors.index.json", index, NULL);
    }
}

void hf_place(Plan *plan)
{
    plan_allow_only(plan, "dp");
    if (plan->view.mp && !*plan->view.as)
        place_rank_files(plan);
    else
        place_safetensors(plan);
}

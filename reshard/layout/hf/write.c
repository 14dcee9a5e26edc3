#include "reshard/format/safetensors.h"
#include "reshard/layout/hf/hf.h"
#include "reshard/plan/quantize.h"
#include "reshard/plan/rewrite.h"

/* A file holds more only if one weight does. */
static const uint64_t MAX_FILE_BYTES = 5000000000;

/* Scales lie beside their codes, so that whoever reads one weight sets off no work on the others. */
static const Recipe *build_safetensors(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    Object *tensors = object_container(arena, OBJECT_DICT);
    FOR_EACH(param, *(const Params *)file->subject)
        if (plan_codec(plan, *param))
            hf_add_quantized(arena, plan, *param, tensors);
        else
            object_set(arena, tensors, (*param)->name,
                       logical_object(arena, plan_piece(arena, plan, *param, 0)));
    FOR_EACH(set, plan->source->templates.sets)
        safetensors_inherit(arena, tensors, (*set)->shards[0].graph.root);
    return safetensors_write(arena, tensors, plan->view.quant ? ROUNDER_SIZES_FIRST : WIDER_TYPES_FIRST);
}

/* Returns the bytes that the param takes in the view, and appends the names of its tensors. */
static uint64_t list_tensors(Arena *scratch, const Plan *plan, const Param *param, Strings *names)
{
    if (!plan_codec(plan, param)) {
        const DType *dtype = param->value.whole->dtype;
        PUSH(scratch, *names, param->name);
        return (uint64_t)shape_elements(&param->value.whole->shape) *
               (plan->view.dtype && dtype->floating ? plan->view.dtype : dtype)->size;
    }
    Object *tensors = object_container(scratch, OBJECT_DICT);
    hf_add_quantized(scratch, plan, param, tensors);
    uint64_t size = 0;
    FOR_EACH(member, tensors->members) {
        PUSH(scratch, *names, object_text(member->key));
        size += recipe_size(member->value->tensor->storage->data);
    }
    return size;
}

typedef struct {
    Params params;
    Strings names; /* of its tensors */
} Batch;

typedef VECTOR(Batch) Batches;

/* Returns the bytes of all of them. */
static uint64_t fill_batches(const Plan *plan, Batches *batches)
{
    Arena *arena = plan->arena;
    Arena *scratch = arena_child(arena);
    uint64_t total = 0;
    uint64_t filled = 0;
    FOR_EACH(entry, plan->model->params) {
        Param *param = *entry;
        if (!param->value.whole)
            refuse("%s of %s is not a tensor, so safetensors cannot hold it", param->name, param->files[0]);
        if (plan->cuts[param->index]->resize)
            refuse("Hugging Face's files hold no vocabulary padding; leave out vocab_multiple=");
        Strings names = {0};
        uint64_t size = list_tensors(scratch, plan, param, &names);
        if (!batches->count || filled + size > MAX_FILE_BYTES) {
            PUSH(arena, *batches, (Batch){0});
            filled = 0;
        }
        Batch *batch = &batches->items[batches->count - 1];
        PUSH(arena, batch->params, param);
        FOR_EACH(name, names)
            PUSH(arena, batch->names, *name == param->name ? *name : arena_strdup(arena, *name));
        arena_clear(scratch);
        filled += size;
        total += size;
    }
    return total;
}

static void add_safetensors(Plan *plan)
{
    Arena *arena = plan->arena;
    if (plan->view.quant)
        hf_plan_quantization(plan);
    Batches batches = {0};
    Object *index = object_container(arena, OBJECT_DICT);
    Object *metadata = object_add(arena, index, "metadata", OBJECT_DICT);
    object_set(arena, metadata, "total_size", object_int(arena, (int64_t)fill_batches(plan, &batches)));

    Object *weight_map = object_add(arena, index, "weight_map", OBJECT_DICT);
    for (size_t i = 0; i < batches.count; i++) {
        const char *name = batches.count == 1 ? "model.safetensors"
                                              : arena_printf(arena, "model-%05zu-of-%05zu.safetensors", i + 1,
                                                             batches.count);
        plan_add_shard(plan, name, build_safetensors, &batches.items[i].params, 0);
        Object *file = object_string(arena, name);
        FOR_EACH(tensor, batches.items[i].names)
            object_set(arena, weight_map, *tensor, file);
    }
    if (batches.count > 1)
        plan_add_json(plan, "model.safetensors.index.json", index, NULL);
}

const Writer hf_writer = {"hf", add_safetensors, .codecs = CODEC_FOR_HF};

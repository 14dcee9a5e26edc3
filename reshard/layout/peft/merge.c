#include "reshard/base/pattern.h"
#include "reshard/layout/peft/merging.h"
#include "reshard/layout/peft/peft.h"
#include "reshard/model/description.h"
#include "reshard/model/wrappers.h"
#include "reshard/tensor/low_rank.h"
#include "reshard/tensor/reorder.h"

/* ---- Matching the adapter with the base ---- */

static void assign(Merging *merging, const Change *change)
{
    const Param *param = base_find(merging->arena, &merging->base, change->name);
    Merged *tensor = param ? &merging->tensors.items[param->index] : head_add(merging, change->name);
    if (!tensor)
        refuse(
            "%s changes %s, which the base %s does not have; give as base= the model that it was trained on, "
            "saved by the same class",
            change->file, change->name, merging->base.path);
    if (tensor->change)
        refuse("%s changes both %s and %s, which are one tensor of the base %s; merge it with PEFT",
               change->file, tensor->change->name, change->name, merging->base.path);
    tensor->change = change;
    if (change->tensors[ROLE_WHOLE])
        tensor->start = change->tensors[ROLE_WHOLE];
}

/* A name in modules_to_save need not be in the model: PEFT lists every name of a classifier. */
static void check_copies(const Merging *merging)
{
    Arena *arena = merging->arena;
    const Object *modules = object_get(merging->config.content, "modules_to_save");
    for (int64_t i = 0; object_text(object_at(modules, i)); i++) {
        const char *module = object_text(object_at(modules, i));
        const char *words = arena_printf(arena, ".%s.", module);
        const char *missing = arena_printf(arena, "%s.weight", module);
        missing = head_is_left_out(merging, missing) ? missing : NULL;
        FOR_EACH(tensor, merging->tensors) {
            bool is_inside = strstr(tensor->name, words) || strstr(tensor->name, words + 1) == tensor->name;
            if (is_inside && pattern_match("*.weight", tensor->name, NULL) &&
                !(tensor->change && tensor->change->tensors[ROLE_WHOLE]))
                missing = tensor->name;
        }
        if (missing)
            refuse("%s has %s in modules_to_save, but the adapter holds no values for %s; save the adapter "
                   "again with save_pretrained()",
                   merging->config.label, module, missing);
    }
}

/* ---- One tensor ---- */

/* Whether the matrix is [in, out]. PEFT goes by each layer's class, and its fan_in_fan_out records only the
 * last layer's. So the shape decides, or for a square the name that transformers gives a Conv1D. */
static bool is_transposed(const Merging *merging, const Merged *tensor)
{
    const Change *change = tensor->change;
    const Shape *shape = &tensor->start->shape;
    if (change->is_embedding || !merging->base.has_transposed_layers)
        return change->is_embedding;
    if (shape->size[0] != shape->size[1])
        return shape->size[0] == change->tensors[ROLE_A]->shape.size[1];
    if (!pattern_match(merging->base.names.conv1d, change->module, NULL))
        refuse(
            "%s is square, and the base %s stores some layers transposed, so the files do not say how to add "
            "to it; merge it with PEFT",
            tensor->name, merging->base.path);
    return true;
}

static void check_fits(const Merging *merging, const Merged *tensor, const Shape *found, const Shape *due)
{
    if (!shape_equal(found, due))
        refuse("%s has a change of shape %s to %s, where the base %s needs %s; give the model that it was "
               "trained on as base=",
               tensor->change->file, shape_text(merging->arena, found), tensor->name, merging->base.path,
               shape_text(merging->arena, due));
}

static const Logical *add_product(const Merging *merging, const Merged *tensor, const DType *dtype)
{
    Arena *arena = merging->arena;
    const Logical *const *tensors = tensor->change->tensors;
    bool transposed = is_transposed(merging, tensor);
    LowRank product = {transposed ? logical_transpose(arena, tensors[ROLE_A]) : tensors[ROLE_B],
                       transposed ? logical_transpose(arena, tensors[ROLE_B]) : tensors[ROLE_A],
                       tensor->change->scale};
    Shape shape = {2, {product.left->shape.size[0], product.right->shape.size[1]}};
    check_fits(merging, tensor, &shape, &tensor->start->shape);
    if (!tensors[ROLE_MAGNITUDE])
        return logical_add_product(arena, tensor->start, product, dtype);

    int64_t outputs = transposed ? 1 : 0;
    check_fits(merging, tensor, &tensors[ROLE_MAGNITUDE]->shape, &(Shape){1, {shape.size[outputs]}});
    const Logical *sum = logical_add_product(arena, tensor->start, product, FLOAT32);
    return logical_as_type(arena, logical_rescale(arena, sum, outputs, tensors[ROLE_MAGNITUDE]), dtype);
}

static const Logical *merged_value(const Merging *merging, const Merged *tensor, bool widens)
{
    const DType *stored = tensor->source->value.pieces[0]->dtype;
    const DType *dtype = widens && dtype_is_computable(stored) ? FLOAT32 : stored;
    const Logical *factor = tensor->change ? tensor->change->tensors[ROLE_A] : NULL;
    const Logical *bias = tensor->change ? tensor->change->tensors[ROLE_BIAS] : NULL;
    bool is_computed = factor || bias || tensor->start->dtype != dtype;
    if (is_computed && !(dtype_is_computable(dtype) && dtype_is_computable(tensor->start->dtype)))
        refuse(
            "%s is %s in the base %s, and its change starts from %s; lora=merge computes only with float32, "
            "float16 and bfloat16, so merge it with PEFT",
            tensor->name, stored->name, merging->base.path, tensor->start->dtype->name);
    if (factor)
        return add_product(merging, tensor, dtype);
    if (!bias)
        return logical_as_type(merging->arena, tensor->start, dtype);
    check_fits(merging, tensor, &bias->shape, &tensor->start->shape);
    return logical_add_scaled(merging->arena, tensor->start, bias, tensor->change->scale, dtype);
}

/* ---- The model ---- */

static Model merged_model(Folder *folder, const Merging *merging)
{
    Arena *arena = folder->arena;
    Model model = model_new(arena, folder->label, &folder->site->options->source);
    model.family = folder->site->catalog->any;
    model.templates.sets = merging->base.model->templates.sets;
    model.evidence.neighbours = &folder->neighbours;
    FOR_EACH(tensor, merging->tensors) {
        const Logical *value = merged_value(merging, tensor, folder->needs.master_weights);
        model_add(arena, &model, tensor->name, tensor->source->files, 1)->value.pieces =
            on_one_rank(arena, value).pieces;
    }
    model_collect_evidence(arena, &model);
    Facts facts = model_facts(arena, &model);
    model_join(arena, &model, &facts);
    return model;
}

static void check_is_adapter(const Model *model)
{
    bool is_adapter = false;
    FOR_EACH(param, model->params)
        is_adapter |= name_is_of_peft((*param)->name);
    if (!is_adapter)
        refuse(
            "%s holds no tensor of a PEFT adapter; leave out lora=merge, or give the adapter's folder as the "
            "source and its model as base=",
            model->label);
    if (model->sizes.mp > 1 || model->sizes.ep > 1)
        refuse("%s holds an adapter that is cut for tensor or expert parallelism, which lora=merge does not "
               "handle; save it whole with save_pretrained()",
               model->label);
}

static void merge_checkpoint(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    check_is_adapter(&checkpoint->model);
    Merging merging = {.arena = arena, .config = adapter_config_read(folder)};
    const Model *trained = checkpoint->reader == &peft_reader ? NULL : &checkpoint->model;
    const Model *saved = trained ? peft_read_beside(folder, merging.config.path) : &checkpoint->model;
    Changes changes = adapter_changes(arena, trained, saved, &merging.config);
    merging.base = base_read(folder, &merging.config);

    Description *description =
        description_read_adapted(folder, merging.config.path, merging.base.config_path);
    Neighbour *config = arena_copy(arena, description->config, sizeof *config);
    merging.settings = config->content = object_clone(arena, config->content, NULL);
    description->config = config;

    FOR_EACH(param, merging.base.model->params)
        PUSH(arena, merging.tensors, (Merged){(*param)->name, *param, (*param)->value.pieces[0], NULL});
    FOR_EACH(change, changes)
        assign(&merging, *change);
    check_copies(&merging);
    head_settle(&merging);
    checkpoint->model = merged_model(folder, &merging);
    checkpoint->model.description = description;
}

void peft_merge(Folder *folder)
{
    FOR_EACH(checkpoint, folder->checkpoints)
        merge_checkpoint(*checkpoint);
}

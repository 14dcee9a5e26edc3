/* Reading the quantized folders that servers read. docs/serving.md lists them. */
#include <sys/param.h>

#include "reshard/format/bytes.h"
#include "reshard/layout/hf/hf.h"
#include "reshard/model/supplied.h"
#include "reshard/store/neighbour.h"
#include "reshard/tensor/chunks.h"
#include "reshard/tensor/reorder.h"
#include "reshard/tensor/scaled.h"

static const char BLOCK[] = "quantization_config";

/* One way in which the config says that weights may be stored. */
typedef struct {
    int bits;
    int64_t tile[2];
} Scheme;

typedef struct {
    Arena *arena;
    Arena *scratch;
    Model *model;
    const DType *dtype;
    VECTOR(Scheme) schemes;
} Dequantizer;

static _Noreturn void refuse_variant(const Dequantizer *self, const char *what)
{
    refuse("%s is quantized with %s, which ckptfs cannot undo; give a copy of the model in bf16",
           self->model->label, what);
}

/* ---- The config ---- */

static bool has_text(const Object *holder, const char *key, const char *pattern)
{
    return object_matches(object_get(holder, key), pattern);
}

static bool is_filled(const Object *value)
{
    return object_is_mapping(value) && value->members.count;
}

static int64_t size_of(const Dequantizer *self, const Object *value, const char *key)
{
    int64_t size;
    if (!object_integer(value, &size) || size < 1 || size > INT32_MAX)
        refuse("%sconfig.json has no usable %s in its %s; restore that file", self->model->label, key, BLOCK);
    return size;
}

static void add_block_scheme(Dequantizer *self, int bits, const Object *holder, const char *key)
{
    const Object *sizes = object_get(holder, key);
    PUSH(self->arena, self->schemes,
         (Scheme){bits, {size_of(self, object_at(sizes, 0), key), size_of(self, object_at(sizes, 1), key)}});
}

static void add_group_scheme(Dequantizer *self, const Object *weights)
{
    int bits = (int)size_of(self, object_get(weights, "num_bits"), "num_bits");
    const Object *symmetric = object_get(weights, "symmetric");
    if (symmetric && !value_is_true(symmetric))
        refuse_variant(self, "zero points (symmetric is false)");
    if (bits != 4 && bits != 8)
        refuse_variant(self, arena_printf(self->arena, "num_bits=%d", bits));
    if (bits == 4 && has_text(weights, "type", "float"))
        refuse_variant(self, "compressed-tensors' 4-bit floats");
    if (has_text(weights, "strategy", "block"))
        add_block_scheme(self, bits, weights, "block_structure");
    else if (has_text(weights, "strategy", "group"))
        PUSH(self->arena, self->schemes,
             (Scheme){bits, {1, size_of(self, object_get(weights, "group_size"), "group_size")}});
    else if (has_text(weights, "strategy", "(channel|tensor)"))
        PUSH(self->arena, self->schemes, (Scheme){bits, {has_text(weights, "strategy", "channel"), 0}});
    else
        refuse_variant(self, arena_printf(self->arena, "strategy=%s",
                                          value_text(self->arena, object_get(weights, "strategy"))));
}

static void add_compressed_schemes(Dequantizer *self, const Object *block)
{
    const Object *groups = object_get(block, "config_groups");
    if (is_filled(object_get(block, "transform_config")))
        refuse_variant(self, "rotated weights (transform_config)");
    if (has_text(object_get(block, "sparsity_config"), "format", "sparse*"))
        refuse_variant(self, "a sparse format (sparsity_config)");
    if (is_filled(groups))
        FOR_EACH(group, groups->members)
            if (is_filled(object_get(group->value, "weights")))
                add_group_scheme(self, object_get(group->value, "weights"));
}

/* Returns whether it is a method that is read. */
static bool read_schemes(Dequantizer *self, const Object *block)
{
    if (has_text(block, "quant_method", "compressed-tensors") && !has_text(block, "format", "dense")) {
        add_compressed_schemes(self, block);
    } else if (has_text(block, "quant_method", "fp8") &&
               !object_is_none(object_get(block, "weight_block_size"))) {
        add_block_scheme(self, 8, block, "weight_block_size");
    } else if (has_text(block, "quant_method", "(|fbgemm_)fp8")) {
        PUSH(self->arena, self->schemes, (Scheme){8, {0, 0}});
        PUSH(self->arena, self->schemes, (Scheme){8, {1, 0}});
    }
    return self->schemes.count || has_text(block, "quant_method", "mxfp4");
}

static const DType *own_type(const Object *config)
{
    const Object *name =
        object_get(config, "dtype") ? object_get(config, "dtype") : object_get(config, "torch_dtype");
    const DType *dtype = object_text(name) ? dtype_named(object_text(name)) : NULL;
    return dtype_is_computable(dtype) ? dtype : BFLOAT16;
}

/* ---- The tensors ---- */

/* The tensor whose name is this one's with a suffix, taken out of the model; or NULL. */
static const Logical *take(Dequantizer *self, const char *name, const char *suffix)
{
    const Param *param = map_get(&self->model->by_name, arena_printf(self->scratch, "%s%s", name, suffix));
    if (!param || !param->value.pieces)
        return NULL;
    model_forget(self->arena, self->model, param);
    return param->value.pieces[0];
}

static _Noreturn void refuse_scales(const Dequantizer *self, const Param *weight, const Logical *scales)
{
    const Logical *codes = weight->value.pieces[0];
    refuse("%s of %s is %s %s with %s, which does not fit the %s in its config.json; restore the missing "
           "files, or give a copy of the model in bf16",
           weight->name, weight->files[0], codes->dtype->name, shape_text(self->arena, &codes->shape),
           scales ? arena_printf(self->arena, "scales of %s %s", scales->dtype->name,
                                 shape_text(self->arena, &scales->shape))
                  : "no scales",
           BLOCK);
}

static bool can_scale(const Logical *scales)
{
    return scales && (dtype_is_computable(scales->dtype) || scales->dtype == UINT8 ||
                      scales->dtype == dtype_named("float8_e8m0fnu"));
}

static bool scales_fit(const ScaledMatrix *matrix)
{
    Shape tiles = scaled_tiles(matrix);
    const Shape *stored = &matrix->scales->shape;
    return shape_equal(stored, &tiles) ||
           (stored->axes < 2 && tiles.size[1] == 1 && shape_elements(stored) == tiles.size[0]);
}

/* The size of a tile comes from the config, since the shapes do not show it where the last one is smaller.
 * `columns` is 0 unless the codes are packed. NULL if the shapes fit no scheme, or two. */
static const Logical *dequantize(Dequantizer *self, const Logical *codes, const Logical *scales,
                                 int64_t columns)
{
    ScaledMatrix found = {0};
    FOR_EACH(scheme, self->schemes) {
        KernelCode code = columns                ? (scheme->bits == 4 ? KERNEL_UINT4 : KERNEL_UINT8)
                          : codes->dtype == INT8 ? KERNEL_INT8
                                                 : KERNEL_E4M3;
        ScaledMatrix matrix = {codes,
                               scales,
                               code,
                               columns ? columns : codes->shape.size[1],
                               {scheme->tile[0], scheme->tile[1]}};
        bool codes_fit = columns ? codes->shape.size[1] == howmany(columns, 32 / scheme->bits)
                                 : scheme->bits == 8 || code == KERNEL_INT8;
        if (!codes_fit || !scales_fit(&matrix))
            continue;
        for (int axis = 0; axis < 2; axis++)
            matrix.tile[axis] = scaled_tiles(&matrix).size[axis] > 1 ? matrix.tile[axis] : 0;
        if (found.codes && (found.code != code || memcmp(found.tile, matrix.tile, sizeof found.tile) != 0))
            return NULL;
        found = matrix;
    }
    return found.codes ? logical_dequantize(self->arena, found, self->dtype) : NULL;
}

/* A stack of experts has a first axis with an item for each. */
static const Logical *dequantize_any(Dequantizer *self, const Logical *codes, const Logical *scales,
                                     int64_t columns)
{
    if (!can_scale(scales) || !shape_elements(&codes->shape))
        return NULL;
    if (codes->shape.axes == 2)
        return dequantize(self, codes, scales, columns);
    int64_t count = codes->shape.size[0];
    if (codes->shape.axes != 3 || !scales->shape.axes || scales->shape.size[0] != count)
        return NULL;
    const Logical **items = NEW_ARRAY(self->scratch, const Logical *, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        if (!(items[i] = dequantize(self, logical_item(self->arena, codes, i),
                                    logical_item(self->arena, scales, i), columns)))
            return NULL;
    return logical_stack(self->arena, items, (size_t)count);
}

/* The last entry of weight_shape; -1 if that is no list of sizes. */
static int64_t packed_columns(const Logical *shape, Arena *scratch)
{
    if (!shape || (shape->dtype != INT64 && shape->dtype != INT32) || shape->shape.axes != 1 ||
        shape->shape.size[0] < 2)
        return -1;
    uint8_t bytes[sizeof(int64_t)];
    const Recipe *sizes = logical_bytes(scratch, shape);
    recipe_fetch(sizes, recipe_size(sizes) - shape->dtype->size, shape->dtype->size, bytes);
    uint64_t columns = little_endian(bytes, shape->dtype->size);
    return columns && columns <= INT32_MAX ? (int64_t)columns : -1;
}

/* gpt-oss: [experts, out, groups, 16] bytes for a weight of [experts, in, out]. */
static const Logical *dequantize_mxfp4(Dequantizer *self, const Logical *blocks, const Logical *scales)
{
    enum { GROUP = 32 };
    Arena *arena = self->arena;
    const int64_t *size = blocks->shape.size;
    if (!scales || scales->dtype != UINT8 || blocks->shape.axes != 4 || size[3] != GROUP / 2 ||
        !shape_elements(&blocks->shape) ||
        !shape_equal(&scales->shape, &(Shape){3, {size[0], size[1], size[2]}}))
        return NULL;
    const Logical *codes = logical_reshape(arena, blocks, &(Shape){3, {size[0], size[1], size[2] * size[3]}});
    const Logical **items = NEW_ARRAY(self->scratch, const Logical *, (size_t)size[0]);
    for (int64_t i = 0; i < size[0]; i++) {
        ScaledMatrix matrix = {logical_item(arena, codes, i),
                               logical_item(arena, scales, i),
                               KERNEL_E2M1,
                               size[2] * GROUP,
                               {1, GROUP}};
        items[i] = logical_transpose(arena, logical_dequantize(arena, matrix, self->dtype));
    }
    return logical_stack(arena, items, (size_t)size[0]);
}

static void replace(Dequantizer *self, Param *param, const char *name, const Logical *floats)
{
    model_forget(self->arena, self->model, param);
    if (map_get(&self->model->by_name, name))
        refuse("%s holds both %s and %s; these files do not belong together", self->model->label, name,
               param->name);
    param->name = param->source_name = param->key =
        strcmp(name, param->name) ? arena_strdup(self->arena, name) : param->name;
    param->value.pieces = on_one_rank(self->arena, floats).pieces;
    map_set(self->arena, &self->model->by_name, param->name, param);
    self->model->is_dequantized = true;
}

static void dequantize_param(Dequantizer *self, Param *param)
{
    const Logical *codes = param->value.pieces[0];
    Match match;
    bool is_mxfp4 =
        !self->schemes.count && codes->dtype == UINT8 && pattern_match("*_blocks", param->name, &match);
    bool is_packed =
        self->schemes.count && codes->dtype == INT32 && pattern_match("*_packed", param->name, &match);
    const char *name = is_mxfp4 || is_packed ? pattern_fill(self->scratch, "*", &match) : param->name;
    if (!is_mxfp4 && !is_packed &&
        (!self->schemes.count || (codes->dtype != FLOAT8 && codes->dtype != INT8) || codes->shape.axes < 2))
        return;
    if (take(self, name, "_g_idx"))
        refuse_variant(self, "reordered groups (actorder)");
    take(self, name, "_zero_point"); /* zeros, since the scheme is symmetric */
    const Logical *scales = take(self, name, is_mxfp4 ? "_scales" : "_scale_inv");
    scales = scales ? scales : take(self, name, "_scale");
    int64_t columns = is_packed ? packed_columns(take(self, name, "_shape"), self->scratch) : 0;
    const Logical *floats = is_mxfp4      ? dequantize_mxfp4(self, codes, scales)
                            : columns < 0 ? NULL
                                          : dequantize_any(self, codes, scales, columns);
    if (!floats)
        refuse_scales(self, param, scales);
    replace(self, param, name, floats);
}

/* Scales of activations and of the KV cache mean nothing to floats. Any others were not applied. */
static void forget_other_scales(Dequantizer *self)
{
    FOR_EACH(entry, self->model->params) {
        const Param *param = *entry;
        if (!map_get(&self->model->by_name, param->name))
            continue;
        if (pattern_match("*(.input|.output|activation|.q|.k|.v|.kv)_(scale|zero_point)", param->name, NULL))
            model_forget(self->arena, self->model, param);
        else if (pattern_match("*(.weight_scale|.weight_packed|.weight_global_scale|_scale_inv)", param->name,
                               NULL))
            refuse_variant(self, arena_printf(self->arena, "a scheme that has the tensor %s", param->name));
    }
}

/* ---- All of them ---- */

/* A copy in floats often keeps the config of the quantized model. */
static bool has_only_floats(const Model *model)
{
    FOR_EACH(param, model->params)
        if (!(*param)->value.pieces || !dtype_is_computable((*param)->value.pieces[0]->dtype))
            return false;
    return true;
}

/* The folder's own, by either spelling, and that of config=. */
static size_t list_configs(Folder *folder, Neighbour *configs[3])
{
    configs[0] = neighbour_open(folder, "config.json", NEIGHBOUR_JSON);
    if (!folder->site->options->source.config)
        return 1;
    configs[1] = configs[0];
    configs[0] = neighbour_open(folder, "./config.json", NEIGHBOUR_JSON);
    configs[2] = map_get(&folder->neighbours, supplied_path(folder));
    return 3;
}

void hf_dequantize(Checkpoint *checkpoint, const DType *dtype)
{
    Arena *arena = checkpoint->folder->arena;
    Neighbour *configs[3];
    size_t count = list_configs(checkpoint->folder, configs);
    const Object *config = NULL;
    for (size_t i = count; i-- > 0;)
        config = is_filled(object_get(configs[i]->content, BLOCK)) ? configs[i]->content : config;
    Dequantizer self = {arena, arena_child(arena), &checkpoint->model,
                        .dtype = dtype ? dtype : own_type(config)};
    if (!read_schemes(&self, object_get(config, BLOCK)))
        return;
    FOR_EACH(param, self.model->params) {
        if ((*param)->value.pieces)
            dequantize_param(&self, *param);
        arena_clear(self.scratch);
    }
    self.model->is_dequantized = self.model->is_dequantized || has_only_floats(self.model);
    if (!self.model->is_dequantized)
        return;
    forget_other_scales(&self);
    model_remove_forgotten(self.model);
    for (size_t i = 0; i < count; i++) {
        object_remove(arena, configs[i]->content, BLOCK);
        configs[i]->is_replaced = true;
    }
}

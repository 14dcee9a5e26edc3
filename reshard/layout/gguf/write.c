/* The target's "document" says what to write, under these keys:
 *
 *     general    keys of the file
 *     gguf       keys under the name of the architecture
 *     types      by a tensor's name without layer and suffix, or "matrix": its type, or one for each layer
 *     vectors    further tensors, as lists of numbers
 *     plus_one   the pattern of tensors that llama.cpp wants with 1 added
 */
#include "reshard/layout/gguf/gguf.h"
#include "reshard/layout/gguf/tokenizer.h"
#include "reshard/plan/quantize.h"
#include "reshard/tensor/low_rank.h"

typedef struct {
    const Recipe *keys;
    uint64_t key_count;
    const DType **dtypes; /* by the index of a param that has no codec */
} Contents;

static const Object *template_at(const Plan *plan, const char *path)
{
    return object_path(plan->model->evidence.root, path);
}

/* ---- Types ---- */

/* NULL for the type that the weights have. */
static const char *type_name(Arena *scratch, const Plan *plan, const Param *param)
{
    Match match;
    if (param->value.whole->shape.axes < 2)
        return FLOAT32->name;
    if (!pattern_match("blk.{layer}.*.weight", param->name, &match))
        pattern_match("*.weight", param->name, &match);
    const Object *type = object_get(template_at(plan, "types"), pattern_fill(scratch, "*", &match));
    type = type ? type : template_at(plan, "types.matrix");
    return object_text(object_is_sequence(type) ? object_at(type, match_number(&match, "layer")) : type);
}

/* As llama-quantize does, a type whose blocks do not fit the rows gives way to its fallback, and then to
 * float16. */
static const DType **choose_types(Plan *plan, Arena *scratch)
{
    const DType **types = NEW_ARRAY(plan->arena, const DType *, plan->model->params.count);
    const Param *misfit = NULL;
    size_t misfits = 0;
    FOR_EACH(entry, plan->model->params) {
        const Param *param = *entry;
        const Logical *tensor = param->value.whole;
        if (!dtype_is_computable(tensor->dtype))
            refuse("%s of %s is %s, but as=gguf takes float32, float16 and bfloat16", param->source_name,
                   param->files[0], tensor->dtype->name);
        const char *name = type_name(scratch, plan, param);
        const Codec *wanted = name ? codec_of_gguf_type(name) : NULL;
        const Codec *codec = wanted;
        while (codec && tensor->shape.size[tensor->shape.axes - 1] % codec->block[1])
            codec = codec->fallback ? codec_of_gguf_type(codec->fallback) : NULL;
        plan->codecs[param->index] = codec;
        types[param->index] = wanted             ? FLOAT16
                              : name             ? dtype_named(name)
                              : plan->view.dtype ? plan->view.dtype
                                                 : tensor->dtype;
        if (codec != wanted && !misfits++)
            misfit = param;
    }
    if (misfit)
        plan_notice(
            plan,
            "%s: the rows of %zu tensors, such as %s %s, make no whole blocks of their type, so they take "
            "llama-quantize's fallback, which is larger",
            plan->source->label, misfits, misfit->name, shape_text(scratch, &misfit->value.whole->shape));
    return types;
}

/* ---- Tensors ---- */

static const Logical *vector_of(Arena *arena, const float *values, size_t count)
{
    return logical_flat(arena, recipe_literal(arena, values, count * sizeof *values), FLOAT32,
                        &(Shape){1, {(int64_t)count}});
}

static const Logical *plus_one(Arena *arena, const Logical *vector)
{
    size_t count = (size_t)vector->shape.size[0];
    float *ones = NEW_ARRAY(arena, float, count);
    for (size_t i = 0; i < count; i++)
        ones[i] = 1;
    return logical_add_scaled(arena, vector, vector_of(arena, ones, count), 1, FLOAT32);
}

static GgufTensor tensor_of_param(Arena *arena, const Plan *plan, const Param *param, const DType *dtype)
{
    const Logical *whole = param->value.whole;
    const Codec *codec = plan_codec(plan, param);
    if (codec)
        return (GgufTensor){param->name, whole->shape, codec->gguf_type,
                            logical_bytes(arena, plan_encode(arena, plan, param, 0).values)};
    const char *raised = object_text(template_at(plan, "plus_one"));
    const Logical *values = raised && pattern_match(raised, param->name, NULL)
                                ? plus_one(arena, whole)
                                : logical_as_type(arena, whole, dtype);
    return (GgufTensor){param->name, whole->shape, gguf_float_type(dtype), logical_bytes(arena, values)};
}

static GgufTensor tensor_of_list(Arena *arena, const Member *member)
{
    const Objects *numbers = &member->value->items;
    float *values = NEW_ARRAY(arena, float, numbers->count);
    for (size_t i = 0; i < numbers->count; i++)
        values[i] = (float)numbers->items[i]->real;
    const Logical *vector = vector_of(arena, values, numbers->count);
    return (GgufTensor){arena_printf(arena, "%s.weight", object_text(member->key)), vector->shape,
                        gguf_float_type(FLOAT32), logical_bytes(arena, vector)};
}

static const Recipe *build(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    const Contents *contents = file->subject;
    const Object *vectors = template_at(plan, "vectors");
    VECTOR(GgufTensor) tensors = {0};
    if (vectors)
        FOR_EACH(member, vectors->members)
            PUSH(arena, tensors, tensor_of_list(arena, member));
    FOR_EACH(param, plan->model->params)
        PUSH(arena, tensors, tensor_of_param(arena, plan, *param, contents->dtypes[(*param)->index]));
    return gguf_write(arena, contents->keys, contents->key_count, tensors.items, tensors.count);
}

/* ---- Keys ---- */

static void add_keys(GgufList *keys, const char *name, const Object *value)
{
    if (!object_is_mapping(value)) {
        gguf_add_value(keys, name, value);
        return;
    }
    FOR_EACH(member, value->members)
        add_keys(keys, arena_printf(keys->arena, "%s.%s", name, object_text(member->key)), member->value);
}

static void add_gguf(Plan *plan)
{
    Arena *scratch = arena_child(plan->arena);
    GgufList keys = {.arena = scratch};
    add_keys(&keys, "general", template_at(plan, "general"));
    add_keys(&keys, object_text(template_at(plan, "general.architecture")), template_at(plan, "gguf"));
    tokenizer_write(plan, &keys);
    Contents *contents = NEW(plan->arena, Contents);
    *contents = (Contents){recipe_literal(plan->arena, keys.bytes.items, keys.bytes.count), keys.count,
                           choose_types(plan, scratch)};
    arena_clear(scratch);
    plan_add_shard(plan, "model.gguf", build, contents, 0);
}

const Writer gguf_writer = {"gguf", add_gguf, .codecs = CODEC_FOR_GGUF, .is_standalone = true};

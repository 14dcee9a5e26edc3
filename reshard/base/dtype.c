#include "reshard/base/dtype.h"

#include <inttypes.h>
#include <string.h>

const DType dtypes[] = {
    {"float32", "FloatStorage", "F32", 4, true},
    {"float16", "HalfStorage", "F16", 2, true},
    {"bfloat16", "BFloat16Storage", "BF16", 2, true},
    {"float64", "DoubleStorage", "F64", 8, true},
    {"int8", "CharStorage", "I8", 1, false},
    {"uint8", "ByteStorage", "U8", 1, false},
    {"int16", "ShortStorage", "I16", 2, false},
    {"int32", "IntStorage", "I32", 4, false},
    {"int64", "LongStorage", "I64", 8, false},
    {"bool", "BoolStorage", "BOOL", 1, false},
    {"complex64", "ComplexFloatStorage", "C64", 8, false},
    {"complex128", "ComplexDoubleStorage", NULL, 16, false},
    {"qint8", "QInt8Storage", NULL, 1, false},
    {"quint8", "QUInt8Storage", NULL, 1, false},
    {"qint32", "QInt32Storage", NULL, 4, false},
    {"quint4x2", "QUInt4x2Storage", NULL, 1, false},
    {"quint2x4", "QUInt2x4Storage", NULL, 1, false},
    {"uint16", NULL, "U16", 2, false},
    {"uint32", NULL, "U32", 4, false},
    {"uint64", NULL, "U64", 8, false},
    {"complex32", NULL, NULL, 4, false},
    {"float8_e4m3fn", NULL, "F8_E4M3", 1, true},
    {"float8_e5m2", NULL, "F8_E5M2", 1, true},
    {"float8_e4m3fnuz", NULL, "F8_E4M3FNUZ", 1, true},
    {"float8_e5m2fnuz", NULL, "F8_E5M2FNUZ", 1, true},
    {"float8_e8m0fnu", NULL, "F8_E8M0", 1, true},
    {"float4_e2m1fn_x2", NULL, "F4", 1, true},
    {"bits8", NULL, NULL, 1, false},
    {"bits16", NULL, NULL, 2, false},
    {"bits1x8", NULL, NULL, 1, false},
    {"bits2x4", NULL, NULL, 1, false},
    {"bits4x2", NULL, NULL, 1, false},
};
const size_t dtype_count = COUNT_OF(dtypes);

typedef enum { BY_NAME, BY_STORAGE, BY_SAFETENSORS } Column;

static const DType *find(Column column, const char *wanted)
{
    for (const DType *dtype = dtypes; dtype < dtypes + dtype_count; dtype++) {
        const char *spellings[] = {dtype->name, dtype->storage, dtype->safetensors};
        if (spellings[column] && !strcmp(spellings[column], wanted))
            return dtype;
    }
    return NULL;
}

const DType *dtype_named(const char *name)
{
    return find(BY_NAME, name);
}

const DType *dtype_of_storage(const char *storage)
{
    return find(BY_STORAGE, storage);
}

const DType *dtype_of_safetensors(const char *code)
{
    return find(BY_SAFETENSORS, code);
}

int dtype_packing(const DType *dtype)
{
    return strcmp(dtype->name, "float4_e2m1fn_x2") ? 1 : 2;
}

int64_t shape_elements(const Shape *shape)
{
    /* An empty axis does not excuse the others: their product is used as a stride. */
    int64_t product = 1;
    bool empty = false;
    for (int64_t axis = 0; axis < shape->axes; axis++) {
        int64_t size = shape->size[axis];
        empty |= size == 0;
        if (size < 0 || __builtin_mul_overflow(product, size ? size : 1, &product) || product >> 52)
            refuse("a tensor has an impossible shape; the file is damaged");
    }
    return empty ? 0 : product;
}

bool shape_equal(const Shape *a, const Shape *b)
{
    return a->axes == b->axes && !memcmp(a->size, b->size, (size_t)a->axes * sizeof a->size[0]);
}

const char *shape_text(Arena *arena, const Shape *shape)
{
    Buffer text = {0};
    buffer_printf(arena, &text, "[");
    for (int64_t axis = 0; axis < shape->axes; axis++)
        buffer_printf(arena, &text, "%s%" PRId64, axis ? ", " : "", shape->size[axis]);
    buffer_printf(arena, &text, "]");
    return text.items;
}

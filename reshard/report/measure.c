#include "reshard/report/measure.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "kernels/kernels.h"

enum { RANGE_ELEMENTS = 1 << 18 };

void verifier_report(Verifier *verifier, const char *format, ...)
{
    char text[sizeof(Error)];
    size_t used = verifier->side ? (size_t)snprintf(text, sizeof text, "in %s, ", verifier->side) : 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, sizeof text - used, format, arguments);
    va_end(arguments);
    if (map_get(&verifier->findings, text))
        return;
    map_set(verifier->arena, &verifier->findings, text, verifier);
    verifier->found(verifier->context, text);
}

void verifier_raise(Verifier *verifier, const Doubts *doubts, bool strict)
{
    FOR_EACH(doubt, *doubts) {
        Error error;
        if (!doubt_raise(strict, &error, "%s", *doubt))
            verifier_report(verifier, "%s", error.message);
    }
}

/* ---- Elements ---- */

/* An element is not finite if its bits under `mask` are `special`. It is then an infinity if the type has a
 * `fraction` and that is zero, and else a NaN. */
typedef struct {
    const char *name;
    uint64_t mask, special, fraction;
} FloatFormat;

static const FloatFormat formats[] = {
    {"float64", 0x7ffULL << 52, 0x7ffULL << 52, (1ULL << 52) - 1},
    {"float32", 0x7f800000, 0x7f800000, 0x7fffff},
    {"float16", 0x7c00, 0x7c00, 0x3ff},
    {"bfloat16", 0x7f80, 0x7f80, 0x7f},
    {"float8_e5m2", 0x7c, 0x7c, 0x3},
    {"float8_e4m3fn", 0x7f, 0x7f, 0},
    {"float8_e4m3fnuz", 0xff, 0x80, 0},
    {"float8_e5m2fnuz", 0xff, 0x80, 0},
    {"float8_e8m0fnu", 0xff, 0xff, 0},
};

static const FloatFormat *format_of(const DType *dtype)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (!strcmp(formats[i].name, dtype->name))
            return &formats[i];
    return NULL;
}

static inline uint64_t bits_at(const void *elements, size_t index, size_t size)
{
    switch (size) {
    case 1:
        return ((const uint8_t *)elements)[index];
    case 2:
        return ((const uint16_t *)elements)[index];
    case 4:
        return ((const uint32_t *)elements)[index];
    default:
        return ((const uint64_t *)elements)[index];
    }
}

static bool has_values(const DType *dtype)
{
    return dtype_is_computable(dtype) || dtype == FLOAT64 || !strncmp(dtype->name, "int", 3) ||
           !strncmp(dtype->name, "uint", 4);
}

/* For a type that has_values(). A long double holds every one of them exactly. */
static long double value_at(const void *elements, size_t index, const DType *dtype)
{
    if (dtype_is_computable(dtype))
        return kernel_float_load(elements, index, kernel_float(dtype));
    uint64_t bits = bits_at(elements, index, dtype->size);
    if (dtype == FLOAT64)
        return ((union {
                   uint64_t bits;
                   double value;
               }){bits})
            .value;

    int unused = 64 - 8 * dtype->size;
    return dtype->name[0] == 'u' ? (long double)bits : (long double)((int64_t)(bits << unused) >> unused);
}

/* ---- A pass ---- */

typedef struct {
    uint64_t nans, infinities;
    uint64_t unequal;
    double largest;    /* difference */
    double squares[2]; /* of the first tensor's values, and of the differences */
} Tally;

typedef struct Measurement Measurement;

struct Measurement {
    Verifier *verifier;
    void (*count)(const Measurement *measurement, void *const data[2], size_t elements, Tally *tally);
    const Logical *tensors[2]; /* the second may be NULL */
    Readable bytes[2];
    Audit *audits[2]; /* sum the records on the way, for measure_records() */
    uint64_t elements;

    pthread_mutex_t lock;
    Tally tally;
    atomic_bool failed;
    Error error;
};

static void measure_range(void *context, size_t index)
{
    Measurement *measurement = context;
    if (measurement->failed)
        return;
    Verifier *verifier = measurement->verifier;
    uint64_t first = (uint64_t)index * RANGE_ELEMENTS;
    size_t elements = MIN(measurement->elements - first, RANGE_ELEMENTS);
    void *data[2] = {0};
    Error error;
    bool read = true;
    for (int i = 0; read && i < 2 && measurement->tensors[i]; i++) {
        size_t size = measurement->tensors[i]->dtype->size;
        data[i] = malloc(elements * size);
        read = data[i] ? audit_range(measurement->audits[i], first * size, elements * size, &error) &&
                             recipe_copy(verifier->runtime, &measurement->bytes[i], first * size,
                                         elements * size, data[i], &error)
                       : error_set(&error, ENOMEM, "out of memory");
        verifier->advance(verifier->context, elements * size);
    }
    Tally tally = {0};
    if (read)
        measurement->count(measurement, data, elements, &tally);
    else if (!atomic_exchange(&measurement->failed, true))
        measurement->error = error;
    free(data[0]);
    free(data[1]);

    pthread_mutex_lock(&measurement->lock);
    Tally *sum = &measurement->tally;
    *sum = (Tally){sum->nans + tally.nans,
                   sum->infinities + tally.infinities,
                   sum->unequal + tally.unequal,
                   fmax(sum->largest, tally.largest),
                   {sum->squares[0] + tally.squares[0], sum->squares[1] + tally.squares[1]}};
    pthread_mutex_unlock(&measurement->lock);
}

static void report_failure(Verifier *verifier, const Error *error)
{
    if (error->code == ENOMEM)
        refuse_with(error);
    verifier_report(verifier, "%s", error->message);
}

static void close_audit(void *audit)
{
    audit_close(audit);
}

/* Leaves a failure in the measurement. */
static bool measure(Measurement *measurement, Arena *scratch)
{
    measurement->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    measurement->elements = (uint64_t)shape_elements(&measurement->tensors[0]->shape);
    for (int i = 0; i < 2 && measurement->tensors[i]; i++) {
        const Recipe *bytes = measurement->bytes[i].recipe = logical_bytes(scratch, measurement->tensors[i]);
        measurement->audits[i] = audit_open(measurement->verifier->sums, bytes, &measurement->error);
        if (!measurement->audits[i])
            refuse_with(&measurement->error);
        arena_defer(scratch, close_audit, measurement->audits[i]);
    }
    kernel_parallel_for(howmany(measurement->elements, RANGE_ELEMENTS), measure_range, measurement);
    return !measurement->failed;
}

void measure_records(Verifier *verifier, const Recipe *recipe)
{
    Error error;
    if (recipe && !audit_recipe(verifier->sums, recipe, &error))
        report_failure(verifier, &error);
}

static void count_special(const Measurement *measurement, void *const data[2], size_t elements, Tally *tally)
{
    const DType *dtype = measurement->tensors[0]->dtype;
    const FloatFormat *format = format_of(dtype);
    for (size_t i = 0; format && i < elements; i++) {
        uint64_t bits = bits_at(data[0], i, dtype->size);
        if ((bits & format->mask) != format->special)
            continue;
        if (format->fraction && !(bits & format->fraction))
            tally->infinities++;
        else
            tally->nans++;
    }
}

void measure_tensor(Verifier *verifier, Arena *scratch, const char *name, const Logical *tensor)
{
    Measurement measurement = {verifier, count_special, .tensors = {tensor}};
    bool read = measure(&measurement, scratch);
    verifier->tensors++;
    /* Values are worth a word only if their bytes are the ones that were saved. */
    Error error;
    const Tally *tally = &measurement.tally;
    if (!audit_finish(measurement.audits[0], &error))
        report_failure(verifier, &error);
    else if (!read)
        report_failure(verifier, &measurement.error);
    else if (tally->nans || tally->infinities)
        verifier_report(verifier, "%s has %" PRIu64 " NaN and %" PRIu64 " infinite values among %" PRIu64,
                        name, tally->nans, tally->infinities, measurement.elements);
}

static void count_unequal(const Measurement *measurement, void *const data[2], size_t elements, Tally *tally)
{
    const DType *a = measurement->tensors[0]->dtype;
    const DType *b = measurement->tensors[1]->dtype;
    if (a == b && !memcmp(data[0], data[1], elements * a->size))
        return;
    bool by_value = has_values(a);
    for (size_t i = 0; i < elements; i++) {
        if (!by_value) {
            tally->unequal +=
                memcmp((char *)data[0] + i * a->size, (char *)data[1] + i * a->size, a->size) != 0;
            continue;
        }
        long double x = value_at(data[0], i, a);
        long double y = value_at(data[1], i, b);
        if (x == y || (isnan(x) && isnan(y)))
            continue;
        tally->unequal++;
        tally->largest = isnan(x - y) ? INFINITY : fmax(tally->largest, (double)fabsl(x - y));
    }
}

bool measure_equal(Verifier *verifier, Arena *scratch, const Logical *a, const Logical *b)
{
    Measurement measurement = {verifier, count_unequal, .tensors = {a, b}};
    return measure(&measurement, scratch) && !measurement.tally.unequal;
}

bool measure_difference(Verifier *verifier, Arena *scratch, const char *name, const Logical *a,
                        const Logical *b)
{
    const char *types =
        a->dtype == b->dtype ? "" : arena_printf(scratch, " (%s against %s)", a->dtype->name, b->dtype->name);
    if (*types && !(has_values(a->dtype) && has_values(b->dtype))) {
        verifier_report(verifier, "%s differs in type%s", name, types);
        return false;
    }
    Measurement measurement = {verifier, count_unequal, .tensors = {a, b}};
    if (!measure(&measurement, scratch)) {
        report_failure(verifier, &measurement.error);
        return false;
    }
    const Tally *tally = &measurement.tally;
    if (tally->unequal)
        verifier_report(verifier, "%s differs in %" PRIu64 " of %" PRIu64 " values%s%s", name, tally->unequal,
                        measurement.elements,
                        has_values(a->dtype) ? arena_printf(scratch, ", by up to %.3g", tally->largest) : "",
                        types);
    return !tally->unequal;
}

static void count_error(const Measurement *measurement, void *const data[2], size_t elements, Tally *tally)
{
    KernelFloat types[] = {kernel_float(measurement->tensors[0]->dtype),
                           kernel_float(measurement->tensors[1]->dtype)};
    for (size_t i = 0; i < elements; i++) {
        double value = kernel_float_load(data[0], i, types[0]);
        double difference = fabs(kernel_float_load(data[1], i, types[1]) - value);
        tally->squares[0] += value * value;
        tally->squares[1] += difference * difference;
        tally->largest = MAX(tally->largest, difference);
    }
}

void measure_error(Verifier *verifier, Arena *scratch, const char *name, const Logical *exact,
                   const Logical *rounded)
{
    Measurement measurement = {verifier, count_error, .tensors = {exact, rounded}};
    if (!measure(&measurement, scratch)) {
        report_failure(verifier, &measurement.error);
        return;
    }
    const Tally *tally = &measurement.tally;
    double relative = tally->squares[0] > 0 ? sqrt(tally->squares[1] / tally->squares[0]) : 0;
    verifier->measured(verifier->context, arena_printf(scratch, "%s: error %.3f%% RMS, %.3g at most", name,
                                                       100 * relative, tally->largest));
}

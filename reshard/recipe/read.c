#include "reshard/recipe/read.h"

#include <errno.h>
#include <libdeflate.h>

#include "reshard/recipe/nodes/crc.h"
#include "reshard/recipe/runtime.h"

static bool require_inside(Range range, Error *error)
{
    return (range.offset <= range.of->size && range.size <= range.of->size - range.offset) ||
           error_set(error, EINVAL, "a read lies outside its file");
}

static bool deliver(Reading *reading, const Output *out, Sink sink, void *context)
{
    Mapping **mappings = (Mapping **)scratch_take(reading->source_count * sizeof(Mapping *), reading->error);
    if (!mappings)
        return false;
    for (size_t i = 0; i < reading->source_count; i++)
        mappings[i] = source_mapping(reading->sources[i]);
    mappings_pin(mappings, reading->source_count);
    bool ok = reading_check(reading) && sink(context, out->pieces, out->count, reading->error);
    mappings_unpin();
    return ok;
}

bool recipe_read(Runtime *runtime, const Readable *what, uint64_t offset, size_t size, Sink sink,
                 void *context, Error *error)
{
    SCRATCH_SCOPE;
    Range range = {what->recipe, offset, size};
    Reading reading = {.runtime = runtime, .what = what, .error = error, .uses_cache = true};
    if (!require_inside(range, error))
        return false;
    Forecast next = ahead_notice(runtime->ahead, &reading, range);
    Output out;
    bool ok = output_open(&out, size, error) && range_read(&reading, range, &out) &&
              deliver(&reading, &out, sink, context);
    forecast_prefetch(&reading, &next);
    return reading_end(&reading, ok);
}

bool recipe_copy(Runtime *runtime, const Readable *what, uint64_t offset, size_t size, void *out,
                 Error *error)
{
    Range range = {what->recipe, offset, size};
    Reading reading = {.runtime = runtime, .what = what, .error = error, .uses_cache = true};
    if (!require_inside(range, error))
        return false;
    Forecast next = ahead_notice(runtime->ahead, &reading, range);
    forecast_prefetch(&reading, &next);
    return reading_end(&reading, range_copy(&reading, range, out));
}

void recipe_prepare(Runtime *runtime, const Readable *what)
{
    ahead_prepare(runtime->ahead, what);
}

void recipe_expect(const Recipe *recipe, uint64_t offset, size_t size)
{
    require_range(recipe, offset, size);
    Error error;
    range_prefetch(&(Reading){.runtime = runtime_plain(), .error = &error}, (Range){recipe, offset, size});
}

void recipe_fetch(const Recipe *recipe, uint64_t offset, size_t size, void *out)
{
    require_range(recipe, offset, size);
    Error error;
    Reading reading = {.runtime = runtime_plain(), .error = &error};
    bool ok = reading.runtime ? range_copy(&reading, (Range){recipe, offset, size}, out)
                              : error_set(&error, ENOMEM, "out of memory");
    if (!reading_end(&reading, ok))
        refuse_with(&error);
}

char *recipe_load(Arena *arena, const Recipe *recipe)
{
    char *bytes = arena_alloc(arena, recipe->size + 1, 1);
    recipe_fetch(recipe, 0, recipe->size, bytes);
    Record *record = node_record(recipe);
    Error error;
    if (record && !record_verify(record, libdeflate_crc32(0, bytes, recipe->size), &error))
        refuse_with(&error);
    return bytes;
}

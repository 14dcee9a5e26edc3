#include "kernels/cursor.h"

#include "kernels/job.h"

#include <assert.h>
#include <string.h>

Cursor cursor_at(const KernelInput *in, size_t offset)
{
    Cursor cursor = {.parts = in->parts, .part_count = in->part_count};
    for (size_t i = 0; i < in->part_count; i++)
        cursor.row_size += in->parts[i].run;
    assert(cursor.row_size > 0);
    cursor_skip(&cursor, in->skip + offset);
    return cursor;
}

void cursor_skip(Cursor *cursor, size_t size)
{
    if (size > cursor->row_size) {
        cursor->row += size / cursor->row_size;
        size %= cursor->row_size;
    }
    cursor->offset += size;
    while (cursor->offset >= cursor->parts[cursor->part].run) {
        cursor->offset -= cursor->parts[cursor->part].run;
        if (++cursor->part == cursor->part_count) {
            cursor->part = 0;
            cursor->row++;
        }
    }
}

void cursor_copy(Cursor *cursor, void *out, size_t size)
{
    for (size_t done = 0; done < size;) {
        size_t run = size_min(size - done, cursor_run(cursor));
        memcpy((uint8_t *)out + done, cursor_data(cursor), run);
        cursor_skip(cursor, run);
        done += run;
    }
}

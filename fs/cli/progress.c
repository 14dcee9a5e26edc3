#include "fs/cli/progress.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "reshard/base/clock.h"

#define ERASE_LINE "\r\033[K"

enum { DRAW_INTERVAL = 200 };

SizeText size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int power = 0;
    while (bytes >> 10 * power >= 1024)
        power++;
    SizeText size;
    snprintf(size.text, sizeof size.text, "%.*f %s", power > 0, (double)bytes / (double)(1ULL << 10 * power),
             units[power]);
    return size;
}

void progress_begin(Progress *progress, const char *verb, uint64_t total)
{
    *progress = (Progress){
        .verb = verb, .total = total, .shown = isatty(STDERR_FILENO), .start = clock_milliseconds()};
}

void progress_add(Progress *progress, uint64_t bytes)
{
    if (!progress->shown || !bytes)
        return;
    uint64_t done = atomic_fetch_add(&progress->done, bytes) + bytes;
    int64_t now = clock_milliseconds();
    int64_t due = progress->next_draw;
    if (now < due || !atomic_compare_exchange_strong(&progress->next_draw, &due, now + DRAW_INTERVAL))
        return;
    double rate = (double)done * 1000 / (double)(now - progress->start + 1);
    uint64_t left = done < progress->total ? (uint64_t)((double)(progress->total - done) / rate) : 0;
    fprintf(stderr, ERASE_LINE "%s %s of %s, %s/s, %" PRIu64 ":%02" PRIu64 " left", progress->verb,
            size_text(done).text, size_text(progress->total).text, size_text((uint64_t)rate).text, left / 60,
            left % 60);
}

void progress_end(Progress *progress)
{
    if (progress->next_draw)
        fputs(ERASE_LINE, stderr);
}

#include "reshard/base/log.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <syslog.h>

#include "reshard/base/address_space.h"
#include "reshard/base/map.h"

enum { LINE = sizeof(((Error *)0)->message), ERRORS_KEPT = 32, NOTICES_KEPT = 256 };

static atomic_bool detached;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char errors[ERRORS_KEPT][LINE];
static size_t error_count;
static uint64_t notices[NOTICES_KEPT];
static size_t notice_count;

/* The length of the printable character that starts `text`, or 0. */
static size_t printable_length(const unsigned char *text)
{
    if (text[0] < 0x80)
        return text[0] >= 0x20 && text[0] != 0x7f;
    if (text[0] < 0xc2 || text[0] > 0xf4)
        return 0;
    size_t length = text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : 4;
    unsigned point = text[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3fU);
    }
    static const unsigned least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
    bool surrogate = point >= 0xd800 && point < 0xe000;
    return point >= least[length] && point <= 0x10ffff && !surrogate ? length : 0;
}

char *printable(char *out, size_t size, const char *text)
{
    size_t used = 0;
    for (const unsigned char *next = (const unsigned char *)text; *next && used + 5 <= size;) {
        size_t length = printable_length(next);
        memcpy(out + used, next, length);
        used += length ? length : (size_t)snprintf(out + used, 5, "\\x%02x", *next);
        next += length ? length : 1;
    }
    out[used] = '\0';
    return out;
}

void log_to_syslog(void)
{
    openlog("ckptfs", LOG_PID, LOG_DAEMON);
    detached = true;
}

static void say(int priority, const char *line)
{
    if (detached)
        syslog(priority, "%s", line);
    else
        fprintf(stderr, "ckptfs: %s\n", line);
}

void log_notice(const char *format, ...)
{
    char text[LINE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    uint64_t hash = hash_bytes(text, strlen(text));
    bool said = false;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < NOTICES_KEPT; i++)
        said |= notices[i] == hash;
    if (!said)
        notices[notice_count++ % NOTICES_KEPT] = hash;
    pthread_mutex_unlock(&lock);

    char line[LINE];
    if (!said)
        say(LOG_NOTICE, printable(line, sizeof line, text));
}

void log_error(const Error *error)
{
    char line[LINE];
    printable(line, sizeof line, error->message);
    if (error->code == ENOMEM)
        address_space_explain(line, sizeof line);

    pthread_mutex_lock(&lock);
    bool repeat = error_count && !strcmp(errors[(error_count - 1) % ERRORS_KEPT], line);
    if (!repeat)
        memcpy(errors[error_count++ % ERRORS_KEPT], line, strlen(line) + 1);
    pthread_mutex_unlock(&lock);

    if (!repeat)
        say(LOG_ERR, line);
}

char *log_recent_errors(void)
{
    char *text = calloc(1, sizeof errors + 1);
    if (!text)
        return NULL;
    char *end = text;
    pthread_mutex_lock(&lock);
    for (size_t i = error_count > ERRORS_KEPT ? error_count - ERRORS_KEPT : 0; i < error_count; i++)
        end = stpcpy(stpcpy(end, errors[i % ERRORS_KEPT]), "\n");
    pthread_mutex_unlock(&lock);
    return text;
}

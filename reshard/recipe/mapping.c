#include "reshard/recipe/mapping.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Records are reused but never freed, so the handler can walk them without a lock. */
struct Mapping {
    _Atomic(char *) bytes; /* NULL while the record is idle */
    atomic_size_t size;
    atomic_bool broken;
    atomic_int pins;
    Mapping *older;
    Mapping *next_idle;
};

static _Atomic(Mapping *) newest;
static Mapping *idle;
static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction former_action;

static _Thread_local Mapping *const *pinned;
static _Thread_local size_t pinned_count;

static void add_to_pins(int change)
{
    for (size_t i = 0; i < pinned_count; i++)
        pinned[i]->pins += change;
}

static Mapping *mapping_at(const void *address)
{
    for (Mapping *mapping = newest; mapping; mapping = mapping->older) {
        char *bytes = mapping->bytes;
        if (bytes && (uintptr_t)address - (uintptr_t)bytes < mapping->size && bytes == mapping->bytes)
            return mapping;
    }
    return NULL;
}

static bool replace_with_zeros(Mapping *mapping)
{
    mapping->broken = true;
    add_to_pins(-1); /* or this thread could wait for itself */
    while (mapping->pins > 0)
        poll(NULL, 0, 1);
    /* Sanitizers wrap mmap() in code that is not safe in a handler. */
    long result = syscall(SYS_mmap, mapping->bytes, mapping->size, (long)PROT_READ,
                          (long)(MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE), -1L, 0L);
    add_to_pins(1);
    return result != -1;
}

static void on_bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    int saved = errno;
    Mapping *mapping = info->si_code > 0 ? mapping_at(info->si_addr) : NULL;
    if (!mapping || !replace_with_zeros(mapping)) {
        sigaction(number, &former_action, NULL);
        raise(number);
    }
    errno = saved;
}

/* Checked for every mapping, since a library may have put its own handler in place meanwhile. */
static void install_handler(void)
{
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_RESTART};
    struct sigaction former;
    if (sigaction(SIGBUS, &action, &former) == 0 && former.sa_sigaction != on_bus_error)
        former_action = former;
}

static Mapping *take_record(void)
{
    pthread_mutex_lock(&records_lock);
    install_handler();
    Mapping *mapping = idle;
    if (mapping) {
        idle = mapping->next_idle;
    } else {
        mapping = calloc(1, sizeof *mapping);
        if (mapping) {
            mapping->older = newest;
            newest = mapping;
        }
    }
    pthread_mutex_unlock(&records_lock);
    return mapping;
}

Mapping *mapping_open(int fd, size_t size)
{
    /* A private mapping that is never written follows the file too, and more file systems allow one. */
    char *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (bytes == MAP_FAILED)
        return NULL;
    Mapping *mapping = take_record();
    if (!mapping) {
        munmap(bytes, size);
        errno = ENOMEM;
        return NULL;
    }
    mapping->broken = false;
    mapping->size = size;
    mapping->bytes = bytes;
    return mapping;
}

void mapping_close(Mapping *mapping)
{
    if (!mapping)
        return;
    munmap(atomic_exchange(&mapping->bytes, NULL), mapping->size);
    pthread_mutex_lock(&records_lock);
    mapping->next_idle = idle;
    idle = mapping;
    pthread_mutex_unlock(&records_lock);
}

const char *mapping_bytes(const Mapping *mapping)
{
    return mapping->bytes;
}

bool mapping_is_broken(const Mapping *mapping)
{
    return mapping->broken;
}

void mappings_pin(Mapping *const *mappings, size_t count)
{
    pinned = mappings;
    pinned_count = count;
    add_to_pins(1);
}

void mappings_unpin(void)
{
    add_to_pins(-1);
    pinned_count = 0;
    pinned = NULL;
}

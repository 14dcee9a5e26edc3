#include "fs/mount/handle.h"

#include <fcntl.h>
#include <stdlib.h>

#include "fs/base/fail.h"
#include "fs/base/scope.h"

Handle *handle_new(Handles *handles, Node *node, Error *error)
{
    Handle *handle = malloc(sizeof *handle);
    if (!handle) {
        fail(error, ENOMEM);
        return NULL;
    }
    *handle = (Handle){.node = node, .fd = -1};
    node_retain(node);
    pthread_mutex_lock(&handles->lock);
    LIST_INSERT_HEAD(&handles->open, handle, link);
    pthread_mutex_unlock(&handles->lock);
    return handle;
}

bool handle_take_saved(Handle *handle, int fd, Error *error)
{
    SCOPED(fd) int own = fd;
    int pin = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (!succeeded(pin, error))
        return false;
    handle->fd = take_fd(&own);
    node_pin(handle->node, pin);
    return true;
}

static void handle_free(Handle *handle)
{
    if (handle->entry)
        node_close_in_view(handle->node);
    if (handle->fd >= 0)
        node_unpin(handle->node);
    load_leave(handle->load);
    entry_release(handle->entry);
    free(handle->text);
    drop_fd(&handle->fd);
    drop_listing(&handle->listing);
    node_release(handle->node);
    free(handle);
}

void handle_close(Handles *handles, Handle *handle)
{
    if (!handle)
        return;
    pthread_mutex_lock(&handles->lock);
    LIST_REMOVE(handle, link);
    pthread_mutex_unlock(&handles->lock);
    handle_free(handle);
}

void handles_close_all(Handles *handles)
{
    for (Handle *handle = LIST_FIRST(&handles->open), *next; handle; handle = next) {
        next = LIST_NEXT(handle, link);
        handle_free(handle);
    }
    LIST_INIT(&handles->open);
    loads_clear(&handles->loads);
}

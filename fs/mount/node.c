#include "fs/mount/node.h"

#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "fs/base/fail.h"
#include "fs/base/scope.h"

struct Node {
    Nodes *nodes;
    NodeKind kind;
    uint64_t generation;
    Node *top;  /* the root of its view, or NULL */
    View *view; /* in such a root */

    /* Under the lock: */
    Node *parent;
    char *name;
    bool named;     /* whether it is what its name means at present */
    uint64_t holds; /* look-ups, and children */
    struct stat stat;
    size_t open_files; /* in a view's root */
    int pin;
    size_t pins;
    LIST_ENTRY(Node) link;
};

typedef LIST_HEAD(, Node) NodeList;

struct Nodes {
    pthread_mutex_t lock;
    Node *root;
    void *named; /* a search tree, by parent and name */
    NodeList all;
    size_t open_views;
};

static pthread_mutex_t *lock(Nodes *nodes)
{
    pthread_mutex_lock(&nodes->lock);
    return &nodes->lock;
}

static void drop_lock(pthread_mutex_t **held)
{
    pthread_mutex_unlock(*held);
}

#define LOCK_SCOPE(nodes) SCOPED(lock) __attribute__((unused)) pthread_mutex_t *held = lock(nodes)

static int compare_names(const void *left, const void *right)
{
    const Node *a = left;
    const Node *b = right;
    if (a->parent != b->parent)
        return (uintptr_t)a->parent < (uintptr_t)b->parent ? -1 : 1;
    return strcmp(a->name, b->name);
}

static Node *find(Nodes *nodes, Node *parent, const char *name)
{
    Node **slot = tfind(&(Node){.parent = parent, .name = (char *)name}, &nodes->named, compare_names);
    return slot ? *slot : NULL;
}

static void unname(Node *node)
{
    if (node && node->named) {
        tdelete(node, &node->nodes->named, compare_names);
        node->named = false;
    }
}

/* Without the memory to be found by name a node still works, and the next look-up makes another. */
static void enter_name(Node *node)
{
    unname(find(node->nodes, node->parent, node->name));
    node->named = tsearch(node, &node->nodes->named, compare_names) != NULL;
}

static void node_free(Node *node)
{
    drop_fd(&node->pin);
    free(node->view);
    free(node->name);
    free(node);
}

static void free_all(NodeList *list)
{
    for (Node *node = LIST_FIRST(list), *next; node; node = next) {
        next = LIST_NEXT(node, link);
        node_free(node);
    }
}

static Node *node_new(Nodes *nodes, Node *parent, const char *name, const Finding *finding)
{
    Node *node = malloc(sizeof *node);
    if (!node)
        return NULL;
    *node = (Node){.nodes = nodes, .kind = finding->kind, .generation = finding->generation, .pin = -1};
    node->name = strdup(name);
    node->view = finding->view ? malloc(sizeof(View)) : NULL;
    if (!node->name || (finding->view && !node->view)) {
        node_free(node);
        return NULL;
    }
    node->parent = parent;
    if (parent) {
        parent->holds++;
        node->top = parent->top;
    }
    if (finding->view) {
        *node->view = *finding->view;
        node->top = node;
    }
    LIST_INSERT_HEAD(&nodes->all, node, link);
    return node;
}

Nodes *nodes_new(const View *view)
{
    Nodes *nodes = calloc(1, sizeof *nodes);
    if (!nodes)
        return NULL;
    pthread_mutex_init(&nodes->lock, NULL);
    nodes->root =
        node_new(nodes, NULL, "", &(Finding){.kind = view ? NODE_FOLDER : NODE_VIEWS, .view = view});
    if (nodes->root)
        return nodes;
    free(nodes);
    return NULL;
}

void nodes_free(Nodes *nodes)
{
    if (!nodes)
        return;
    while (nodes->named)
        unname(*(Node **)nodes->named);
    free_all(&nodes->all);
    pthread_mutex_destroy(&nodes->lock);
    free(nodes);
}

Node *nodes_root(Nodes *nodes)
{
    return nodes->root;
}

static bool means_the_same(const Node *node, const Finding *finding)
{
    return node->kind == finding->kind && node->generation == finding->generation &&
           (node->stat.st_mode & S_IFMT) == (finding->stat.st_mode & S_IFMT);
}

Node *nodes_remember(Nodes *nodes, Node *parent, const char *name, const Finding *finding)
{
    LOCK_SCOPE(nodes);
    Node *node = find(nodes, parent, name);
    ino_t inode = finding->stat.st_ino;
    if (node && means_the_same(node, finding)) {
        inode = node->stat.st_ino; /* which a renamed folder keeps */
    } else {
        node = node_new(nodes, parent, name, finding);
        if (!node)
            return NULL;
        enter_name(node);
    }
    node->stat = finding->stat;
    node->stat.st_ino = inode;
    node->holds++;
    return node;
}

void nodes_forget(Nodes *nodes, Node *node, uint64_t lookups)
{
    NodeList ended = LIST_HEAD_INITIALIZER(ended);
    {
        LOCK_SCOPE(nodes);
        for (; node->parent && !(node->holds -= lookups); node = node->parent, lookups = 1) {
            unname(node);
            LIST_REMOVE(node, link);
            LIST_INSERT_HEAD(&ended, node, link);
        }
    }
    free_all(&ended); /* closing a pin may wait for a disk */
}

void node_retain(Node *node)
{
    LOCK_SCOPE(node->nodes);
    node->holds++;
}

void node_release(Node *node)
{
    nodes_forget(node->nodes, node, 1);
}

Node *nodes_find(Nodes *nodes, Node *parent, const char *name)
{
    LOCK_SCOPE(nodes);
    Node *node = find(nodes, parent, name);
    if (node)
        node->holds++;
    return node;
}

void nodes_remove(Nodes *nodes, Node *parent, const char *name)
{
    LOCK_SCOPE(nodes);
    unname(find(nodes, parent, name));
}

void nodes_move(Nodes *nodes, Node *parent, const char *name, Node *new_parent, const char *new_name)
{
    LOCK_SCOPE(nodes);
    Node *node = find(nodes, parent, name);
    unname(node);
    unname(find(nodes, new_parent, new_name));
    char *copy = node ? strdup(new_name) : NULL;
    if (!copy)
        return;
    free(node->name);
    node->name = copy;
    node->parent = new_parent;
    new_parent->holds++;
    parent->holds--; /* never its last hold, while the kernel is renaming in it */
    enter_name(node);
}

NodeKind node_kind(const Node *node)
{
    return node->kind;
}

uint64_t node_generation(const Node *node)
{
    return node->generation;
}

const View *node_view(const Node *node)
{
    return node->top ? node->top->view : NULL;
}

struct stat node_stat(Node *node)
{
    LOCK_SCOPE(node->nodes);
    return node->stat;
}

/* Puts a name before the path that starts at `*start` and ends with the buffer. */
static bool prepend(char path[PATH_MAX], size_t *start, const char *name)
{
    size_t length = strlen(name);
    if (length >= *start)
        return false;
    if (path[*start])
        path[--*start] = '/';
    *start -= length;
    memcpy(path + *start, name, length); /* NOLINT(bugprone-not-null-terminated-result) */
    return true;
}

bool node_path(Node *node, const char *name, char path[PATH_MAX], Error *error)
{
    size_t start = PATH_MAX - 1;
    path[start] = '\0';
    bool fits = prepend(path, &start, name);
    LOCK_SCOPE(node->nodes);
    for (; fits && node->parent && !node->view; node = node->parent) {
        if (node->kind == NODE_FOLDER && !node->named)
            return fail(error, ENOENT);
        fits = prepend(path, &start, node->name);
    }
    memmove(path, path + start, PATH_MAX - start);
    return fits || fail(error, ENAMETOOLONG);
}

bool node_open_in_view(Node *node, Error *error)
{
    Nodes *nodes = node->nodes;
    LOCK_SCOPE(nodes);
    if (!node->top->open_files && nodes->open_views == MAX_OPEN_VIEWS)
        return error_set(error, ENFILE, "cannot open a file of %s: %d views have files open; close some",
                         node->top->name, MAX_OPEN_VIEWS);
    nodes->open_views += !node->top->open_files++;
    return true;
}

void node_close_in_view(Node *node)
{
    LOCK_SCOPE(node->nodes);
    node->nodes->open_views -= !--node->top->open_files;
}

void node_pin(Node *node, int fd)
{
    SCOPED(fd) int spare = fd;
    LOCK_SCOPE(node->nodes);
    if (!node->pins++)
        node->pin = take_fd(&spare);
}

void node_unpin(Node *node)
{
    int last = -1;
    {
        LOCK_SCOPE(node->nodes);
        if (!--node->pins)
            last = take_fd(&node->pin);
    }
    drop_fd(&last);
}

int node_pinned(Node *node)
{
    LOCK_SCOPE(node->nodes);
    return node->pins ? fcntl(node->pin, F_DUPFD_CLOEXEC, 0) : -1;
}

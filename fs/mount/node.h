/* The files and folders that the kernel knows by a node id.
 *
 * A node is one generation of one name. When the name comes to mean other bytes it gets a new node, so the
 * kernel never mixes their pages or sizes. A node holds no source file open: only an open file does that.
 * Everything here is thread-safe, and does no I/O.
 */
#pragma once

#include <limits.h>
#include <sys/stat.h>

#include "reshard/options/options.h"

enum { MAX_OPEN_VIEWS = 64 };

typedef enum {
    NODE_VIEWS,   /* the root of a mount whose folders are views */
    NODE_FOLDER,  /* of a view, of the save folder, or of both */
    NODE_VIRTUAL, /* a file of a view */
    NODE_SAVED,   /* anything else in the save folder; its generation is its inode number there */
    NODE_CONTROL, /* .ckptfs, or a file in it */
} NodeKind;

/* What a look-up found. */
typedef struct {
    NodeKind kind;
    uint64_t generation;
    struct stat stat;
    const View *view; /* only for a view's root */
} Finding;

typedef struct Node Node;
typedef struct Nodes Nodes;

/* The root is that of `view`, or with NULL a folder of views. Returns NULL when memory is short. */
Nodes *nodes_new(const View *view);
void nodes_free(Nodes *nodes); /* accepts NULL */
Node *nodes_root(Nodes *nodes);

/* Counts one look-up of the node for this finding, which is new unless the name still means the same.
 * Returns NULL when memory is short. */
Node *nodes_remember(Nodes *nodes, Node *parent, const char *name, const Finding *finding);
void nodes_forget(Nodes *nodes, Node *node, uint64_t lookups);

/* Keep a node as a look-up would. */
void node_retain(Node *node);
void node_release(Node *node);

/* Counts one look-up of the node that has this name, and returns it; NULL if there is none. */
Node *nodes_find(Nodes *nodes, Node *parent, const char *name);

/* Follow an unlink and a rename. */
void nodes_remove(Nodes *nodes, Node *parent, const char *name);
void nodes_move(Nodes *nodes, Node *parent, const char *name, Node *new_parent, const char *new_name);

NodeKind node_kind(const Node *node);
uint64_t node_generation(const Node *node);
const View *node_view(const Node *node); /* the one it is in; NULL outside any */
struct stat node_stat(Node *node);       /* as of its latest look-up */

/* The path within its view of `name` in `node`, or with "" of the node itself. Fails with ENOENT in a folder
 * that was removed. */
bool node_path(Node *node, const char *name, char path[PATH_MAX], Error *error);

/* Count a view's open files, which hold its plans in memory. Opening fails past MAX_OPEN_VIEWS views. */
bool node_open_in_view(Node *node, Error *error);
void node_close_in_view(Node *node);

/* A pinned file can be reached after it has lost its name. node_pin() takes `fd` over, and the pin lasts
 * until a matching node_unpin() or the node's end. node_pinned() returns a new descriptor, or -1. */
void node_pin(Node *node, int fd);
void node_unpin(Node *node);
int node_pinned(Node *node);

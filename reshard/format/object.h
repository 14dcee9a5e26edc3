/* The object graph of a pickle, held as data: nothing in it is imported or run. JSON documents and the
 * values of rule expressions use the same nodes.
 *
 * Objects are shared, and may form cycles. Scalars are immutable. A parsed graph is immutable too, since
 * many threads plan from it: edit an object_clone(). Every query accepts NULL, and finds nothing in it.
 *
 * Only containers and instances are allocated at full size: look at an object's kind before its fields, and
 * never copy one by assignment.
 */
#pragma once

#include "reshard/base/map.h"
#include "reshard/recipe/recipe.h"

typedef enum __attribute__((packed)) {
    OBJECT_NONE,
    OBJECT_BOOL,
    OBJECT_INT,
    OBJECT_BIG_INT, /* past 64 bits: `bytes`, little-endian two's complement */
    OBJECT_FLOAT,
    OBJECT_STRING,
    OBJECT_OLD_STRING, /* Python 2's str */
    OBJECT_BYTES,
    OBJECT_BYTEARRAY,
    OBJECT_GLOBAL,
    OBJECT_EXTENSION, /* a global that copyreg knows by the number in `integer` */
    OBJECT_TUPLE,
    OBJECT_LIST,
    OBJECT_SET,
    OBJECT_FROZENSET,
    OBJECT_DICT,
    OBJECT_INSTANCE, /* the result of a call: OrderedDict, Namespace, torch.Size, Parameter, anything */
    OBJECT_STORAGE,
    OBJECT_TENSOR,
} ObjectKind;

typedef struct Object Object;

typedef struct {
    Object *key;
    Object *value;
} Member;

typedef VECTOR(Object *) Objects;

/* A strided view of a storage. Like scalars, its shape and strides are immutable, and may be shared. */
typedef struct {
    const DType *dtype;
    const Shape *shape;
    const int64_t *stride; /* by axis, in elements */
    int64_t offset;        /* in elements */
    Object *storage;       /* tensors that share one are saved sharing it */
    bool requires_grad;
    Object *flags; /* {'conj': True} and the like, which make values differ from bytes; usually NULL */
} Tensor;

struct Object {
    ObjectKind kind;
    bool untyped;    /* a STORAGE that is pickled as bytes, which each tensor gives a type of its own */
    bool is_mapping; /* a container that members have been put in */
    bool is_new;     /* an INSTANCE made by cls.__new__(cls, *arguments) rather than callable(*arguments) */
    uint32_t line;   /* in the JSON text that it was read from; or 0 */
    union {
        int64_t integer; /* BOOL, INT */
        double real;
        struct { /* BIG_INT, strings, BYTES, BYTEARRAY; a NUL follows */
            const char *bytes;
            size_t size;
        };
        struct { /* GLOBAL */
            const char *module;
            const char *name;
        };
        struct { /* STORAGE; never changed, so clones share it */
            const DType *dtype;
            const Recipe *data;
        };
        Tensor *tensor;
        struct {                       /* containers and INSTANCE */
            Objects items;             /* sequences and sets; what was appended to an instance */
            VECTOR(Member) members;    /* DICT; what was set in an instance. Change it through object_put() */
            struct MemberIndex *index; /* of members, by key, once there are more than a few */
            Object *callable;
            Object *arguments; /* a TUPLE */
            Object *keywords;  /* for NEWOBJ_EX, or NULL */
            Object *state;     /* BUILD's argument, or NULL */
            Object *setter;    /* if not NULL, setter(instance, state) stands for BUILD */
        };
    };
};

/* ---- Making ---- */

Object *object_none(Arena *arena);
Object *object_bool(Arena *arena, bool value);
Object *object_int(Arena *arena, int64_t value);
Object *object_float(Arena *arena, double value);
Object *object_string(Arena *arena, const char *text);
Object *object_bytes(Arena *arena, ObjectKind kind, const void *bytes,
                     size_t size); /* any kind with `bytes` */
Object *object_global(Arena *arena, const char *module, const char *name);
Object *object_container(Arena *arena, ObjectKind kind); /* an empty TUPLE, LIST, SET or DICT */
Object *object_call(Arena *arena, Object *callable, Object *arguments); /* an INSTANCE */
Object *object_ordered_dict(Arena *arena);
Object *object_namespace(Arena *arena);                /* argparse.Namespace() */
Object *object_size(Arena *arena, const Shape *shape); /* torch.Size */
Object *object_storage(Arena *arena, const DType *dtype, const Recipe *data);

/* A contiguous tensor that fills `storage`. */
Object *object_tensor(Arena *arena, Object *storage, const Shape *shape);

/* A deep copy with the same sharing and cycles. `copies` maps each original to its copy, by address. It may
 * be NULL; an entry made beforehand substitutes that object. Scalars and storages are shared with the
 * original, and get no entry. Depth is no danger. */
Object *object_clone(Arena *arena, const Object *original, Map *copies);

/* The strings, shapes and strides that graphs in one arena have so far. Start with only `scratch` set. */
typedef struct {
    Arena *scratch; /* for the maps, which the graphs do not need */
    Map strings, arrays;
} Interner;

/* A clone that shares only storages, so that a parser can free what it built on the way. Equal strings,
 * shapes and strides are stored once, also across the calls that are given one `interner`, which may be NULL.
 * Returns NULL if the graph nests deeper than MAX_NESTING. */
Object *object_detach(Arena *arena, const Object *original, Interner *interner);

/* ---- Asking ---- */

/* The text of a string of either kind, else NULL. */
const char *object_text(const Object *object);

/* Whether it is an INT, or a FLOAT or BOOL with a whole value; if so, stores it. */
bool object_integer(const Object *object, int64_t *value);

/* Whether it is a torch.Size, or a tuple or list of sizes; if so, stores it. */
bool object_shape(const Object *object, Shape *shape);

bool object_has_bytes(const Object *object);    /* whether `bytes` and `size` are there */
bool object_is_container(const Object *object); /* whether `items` and `members` are; an instance counts */
bool object_is_sequence(const Object *object);  /* a TUPLE or a LIST */
bool object_is_global(const Object *object, const char *module, const char *name);
bool object_is_none(const Object *object);    /* NULL counts */
bool object_is_mapping(const Object *object); /* a DICT, an OrderedDict, or an instance with members */
bool object_is_instance(const Object *object, const char *class_name); /* in any module */

/* Scalars by value (1 equals 1.0), containers and instances member by member, tensors by type and shape.
 * A NaN equals a NaN, and a tuple equals a list. The order of a mapping's members does not count. */
bool object_equal(const Object *a, const Object *b);

/* The tensor that `object` is, or wraps as a Parameter or subclass; else NULL. */
Tensor *object_as_tensor(const Object *object);

/* Whether it is a tensor that cannot be cut by its bytes: sparse, meta, quantized, nested. */
bool object_is_exotic_tensor(const Object *object);

/* A mapping's member or, failing that, an instance's attribute. In constant time. */
Object *object_get(const Object *object, const char *key);

/* A mapping's member with this integer key, or a sequence's item. */
Object *object_at(const Object *object, int64_t key);

/* A mapping's member with this key. Strings, whole numbers and None match by value, other keys by address. */
Object *object_find(const Object *mapping, const Object *key);
bool object_is_found_by_value(const Object *key);

/* Follows "args.hidden_size" or "param_groups.0.lr" down. */
Object *object_path(const Object *object, const char *path);

/* Calls `visit` once for each object reachable from `root`, parents first, in a fixed order. `path` names it
 * for people ("optimizer.state.3.exp_avg") and lasts only for the call. False skips what lies below. */
void object_walk(Arena *arena, const Object *root,
                 bool (*visit)(void *context, Object *object, const char *path), void *context);

/* ---- Editing ---- */

/* Replaces the member in its place, or appends it. In constant time. */
void object_put(Arena *arena, Object *mapping, Object *key, Object *value);

/* The same for a string key; on an instance that is not a mapping, sets the attribute. */
void object_set(Arena *arena, Object *object, const char *key, Object *value);
void object_remove(Arena *arena, Object *object, const char *key); /* in linear time */
void object_clear(Object *mapping); /* removes the members, and keeps the type and attributes */
void object_append(Arena *arena, Object *sequence, Object *item);

/* Makes `tensor` a contiguous one of this shape that fills `storage`. Its wrappers and flags stay; it stops
 * requiring a gradient, as do its wrappers, if the type cannot have one. `object` is what was pickled. */
void object_refill(Arena *arena, Object *object, Object *storage, const Shape *shape);

/* ---- Shorthands, in object_edits.c ---- */

/* Whether it is a string that the pattern matches. */
bool object_matches(const Object *object, const char *pattern);

/* A LIST of these strings. */
Object *object_strings(Arena *arena, const Strings *texts);

/* Puts a new, empty container under `key`, and returns it. */
Object *object_add(Arena *arena, Object *object, const char *key, ObjectKind kind);

/* As object_set(), but only if the object has that key. */
void object_replace(Arena *arena, Object *object, const char *key, Object *value);

/* Puts each member of `from` in `mapping`, and returns that. */
Object *object_update(Arena *arena, Object *mapping, const Object *from);

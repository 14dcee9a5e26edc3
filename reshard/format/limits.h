/* What a file may ask of the parsers. Each limit lies well above what real checkpoints bring, and a file past
 * one is refused at once. Below them, time and memory grow no faster than the file.
 */
#pragma once

enum {
    /* Tensors lie outside the pickle, but NumPy arrays lie in it. */
    MAX_PICKLE_BYTES = 1 << 30,

    /* Values in one pickle or JSON document, each use of a shared one counted. A tensor takes about 20. */
    MAX_OBJECTS = 1 << 24,

    /* The same for pickle_glance(). A chunk of a distributed checkpoint takes about 50. */
    MAX_GLANCED_OBJECTS = 1 << 26,

    /* Python gives up pickling at a depth of some thousands. */
    MAX_NESTING = 20000,

    /* A module's, class's or folder's name; a storage's key. */
    MAX_NAME_BYTES = 1024,
    MAX_KEY_BYTES = 64,

    /* A pickle can use a long string again in two bytes. This bounds the bytes of all its long keys and
     * names, each use counted, over its own size. */
    MAX_REUSE = 64,

    /* Opcodes written a second time because a cycle runs through a tuple. */
    MAX_REMADE = 1 << 20,

    MAX_ZIP_RECORDS = 1 << 20,
    MAX_ZIP_DIRECTORY_BYTES = 256 << 20,

    /* A deflated record's size over its stream's. Deflate itself can reach no more. */
    MAX_INFLATION = 1032,

    /* The safetensors library's own limit for a header. */
    MAX_JSON_BYTES = 100000000,
    MAX_JSON_NESTING = 200,
    MAX_JSON_DIGITS = 400,

    /* libyaml's time is quadratic in the depth. Both count an alias as the value that it repeats. */
    MAX_YAML_NESTING = 64,
    MAX_YAML_EXPANSION = 32 << 20,
};

/* Notes are appended to one of a few books, chosen by their key:
 *
 *     crc | size | key | value      crc | size | key | value      ...
 *
 * The CRC covers the rest of its note. Readers take no lock: a note that is torn or being moved fails its
 * check.
 */
#include <fcntl.h>
#include <libdeflate.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reshard/cache/folder.h"
#include "reshard/cache/io.h"
#include "reshard/cache/store.h"

enum { BOOKS = 64, LARGEST_BOOK = 256 << 10 };

typedef struct {
    uint32_t crc;
    uint32_t size;
    Key key;
} Header;

typedef struct {
    int fd;
    char *bytes; /* with room for one more note */
    size_t size;
} Book;

static void book_close(Book *book)
{
    close_scoped(&book->fd);
    free(book->bytes);
}

#define SCOPED_BOOK __attribute__((cleanup(book_close)))

static bool book_open(Book *book, int folder, const Key *key, int flags)
{
    char name[CACHE_NAME_SIZE];
    snprintf(name, sizeof name, "notes-%02d", key->bytes[0] % BOOKS);
    book->fd = folder_open_file(folder, name, flags);
    struct stat status;
    if (book->fd < 0 || fstat(book->fd, &status) != 0)
        return false;
    book->size = status.st_size < LARGEST_BOOK ? (size_t)status.st_size : LARGEST_BOOK;
    book->bytes = malloc(book->size + sizeof(Header) + LARGEST_NOTE);
    return book->bytes && read_exactly(book->fd, book->bytes, book->size, 0);
}

static size_t note_length(const Header *header)
{
    return sizeof *header + header->size;
}

/* Whether a note, sound or not, lies within the book at `at`. */
static bool header_at(const Book *book, size_t at, Header *header)
{
    if (book->size - at < sizeof *header)
        return false;
    memcpy(header, book->bytes + at, sizeof *header);
    return header->size <= book->size - at - sizeof *header;
}

static uint32_t note_crc(const char *note, const Header *header)
{
    uint32_t seed = libdeflate_crc32(0, CACHE_FORMAT, sizeof CACHE_FORMAT);
    return libdeflate_crc32(seed, note + sizeof header->crc, note_length(header) - sizeof header->crc);
}

bool note_read(Cache *cache, const Key *key, void *out, size_t size)
{
    SCOPED_FD int folder = folder_open(cache, false);
    SCOPED_BOOK Book book = {.fd = -1};
    if (folder < 0 || !book_open(&book, folder, key, O_RDONLY))
        return false;
    Header header;
    for (size_t at = 0; header_at(&book, at, &header); at += note_length(&header)) {
        if (header.size == size && memcmp(&header.key, key, sizeof *key) == 0 &&
            header.crc == note_crc(book.bytes + at, &header)) {
            memcpy(out, book.bytes + at + sizeof header, size);
            futimens(book.fd, NULL);
            return true;
        }
    }
    return false;
}

/* Drops damaged notes, any under `key`, and the older half of a full book. Returns how many bytes are
 * unmoved. */
static size_t book_tidy(Book *book, const Key *key)
{
    size_t oldest = book->size + sizeof(Header) + LARGEST_NOTE > LARGEST_BOOK ? book->size / 2 : 0;
    size_t kept = 0;
    size_t unmoved = 0;
    Header header;
    for (size_t at = 0; header_at(book, at, &header); at += note_length(&header)) {
        if (at < oldest || memcmp(&header.key, key, sizeof *key) == 0 ||
            header.crc != note_crc(book->bytes + at, &header))
            continue;
        if (at == kept)
            unmoved += note_length(&header);
        else
            memmove(book->bytes + kept, book->bytes + at, note_length(&header));
        kept += note_length(&header);
    }
    book->size = kept;
    return unmoved;
}

static void book_append(Book *book, const Key *key, const void *value, size_t size)
{
    char *note = book->bytes + book->size;
    Header header = {0, (uint32_t)size, *key};
    memcpy(note, &header, sizeof header);
    memcpy(note + sizeof header, value, size);
    header.crc = note_crc(note, &header);
    memcpy(note, &header, sizeof header);
    book->size += note_length(&header);
}

bool note_write(Cache *cache, const Key *key, const void *value, size_t size)
{
    SCOPED_FD int folder = folder_open(cache, true);
    SCOPED_FD int lock = folder < 0 ? -1 : folder_reserve(cache, folder, sizeof(Header) + size);
    SCOPED_BOOK Book book = {.fd = -1};
    if (lock < 0 || !book_open(&book, folder, key, O_RDWR | O_CREAT))
        return folder_report_failure(cache);
    size_t unmoved = book_tidy(&book, key);
    book_append(&book, key, value, size);
    return (write_exactly(book.fd, book.bytes + unmoved, book.size - unmoved, unmoved) &&
            ftruncate(book.fd, (off_t)book.size) == 0) ||
           folder_report_failure(cache);
}

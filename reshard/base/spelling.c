#include "reshard/base/spelling.h"

#include <string.h>
#include <sys/param.h>

enum { LONGEST = 32 };

size_t edit_distance(const char *a, const char *b)
{
    size_t rows = strnlen(a, LONGEST);
    size_t columns = strnlen(b, LONGEST);
    size_t edits[LONGEST + 1][LONGEST + 1] = {0};
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t least = MAX(i, j);
            if (i && j) {
                least = MIN(edits[i - 1][j], edits[i][j - 1]) + 1;
                least = MIN(least, edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                least = MIN(least, edits[i - 2][j - 2] + 1);
            edits[i][j] = least;
        }
    }
    return edits[rows][columns];
}

/* What wire.c offers. compiled.py repeats these types, so raise the version with any change to them. */

#include <stdint.h>

#define WIRE_VERSION 1

enum Stop { FULL, LEFT, IDLE, ENDED, FAILED };
enum Outcome { DECODED, UNUSUAL, MALFORMED };
enum Kind { TEXT, BYTES_1, BYTES_2, BYTES_4, BYTES_8, UUID, DATE, TIME, DECIMAL, KINDS };

/* The functions of the libpq that psycopg has loaded. */
typedef struct {
    void *connection;
    int (*get_copy_data)(void *, char **, int);
    int (*consume_input)(void *);
    void (*free_memory)(void *);
} Libpq;

/* Messages, laid end to end. */
typedef struct {
    uint8_t *data;
    int64_t size, room;
    int64_t *starts;
    int64_t count, most;
    const uint8_t *kinds; /* if set, 256 flags: a message is taken only if that of its byte at `kind_at` is set */
    int64_t kind_at;
    char *left; /* after LEFT, the message that was not taken. The caller frees it */
    int64_t left_size;
} Piece;

typedef struct {
    int64_t kind, scale;
    int64_t bytes, nulls; /* of text, and how many NULLs, as measured */
    uint8_t *values;      /* NULL while measuring */
    uint8_t *validity;    /* needed only if there are NULLs */
    int32_t *offsets;     /* needed only for text */
} Column;

int wire_version(void);
int wire_gather(const Libpq *libpq, Piece *piece);
int wire_copy_rows(const uint8_t *data, int64_t size, int64_t at, int64_t rows, Column *columns, int64_t width);
int wire_tuples(
    const uint8_t *data, int64_t size, const int64_t *starts, int64_t rows, Column *columns, int64_t width,
    uint8_t *tags, int64_t *ends
);

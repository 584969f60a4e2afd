/* Takes rows from libpq, and decodes binary COPY and pgoutput into Arrow's buffers.
 *
 * It is plain C, which compiled.py calls through ctypes, so the GIL is released throughout. It allocates nothing: each
 * decoder is called once to measure its columns, and again to fill the buffers that the caller then made.
 * Every length in the input is checked, and `make fuzz` runs the decoders under AddressSanitizer.
 */

#include "wire.h"

#include <string.h>

#define EPOCH_DAYS 10957 /* Postgres counts from 2000 */
#define DAY_MICROS 86400000000LL
#define FIRST_DAY (-719162 - EPOCH_DAYS) /* the years 1 to 9999 */
#define END_DAY (2932897 - EPOCH_DAYS)
#define NEGATIVE 0x4000
#define MOST_SCALE 14

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Arrow's buffers are written as little-endian");

static const int64_t WIDTHS[KINDS] = {
    [BYTES_1] = 1, [BYTES_2] = 2, [BYTES_4] = 4, [BYTES_8] = 8, [UUID] = 16, [DATE] = 4, [TIME] = 8, [DECIMAL] = 16,
};

static inline uint16_t read_16(const uint8_t *at) {
    return (uint16_t)(at[0] << 8 | at[1]);
}

static inline uint32_t read_32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return __builtin_bswap32(value);
}

static inline uint64_t read_64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return __builtin_bswap64(value);
}

int wire_version(void) {
    return WIRE_VERSION;
}

/* Gathering */

static inline int is_wanted(const Piece *piece, const uint8_t *message, int size) {
    return !piece->kinds || (size > piece->kind_at && piece->kinds[message[piece->kind_at]]);
}

int wire_gather(const Libpq *libpq, Piece *piece) {
    int has_read = 0;
    while (piece->count < piece->most) {
        char *message = NULL;
        int size = libpq->get_copy_data(libpq->connection, &message, 1);
        if (size < 0)
            return size == -1 ? ENDED : FAILED;
        if (size == 0) {
            if (has_read)
                return IDLE;
            if (!libpq->consume_input(libpq->connection))
                return FAILED;
            has_read = 1;
            continue;
        }
        has_read = 0;
        if (size > piece->room - piece->size || !is_wanted(piece, (uint8_t *)message, size)) {
            piece->left = message;
            piece->left_size = size;
            return LEFT;
        }
        memcpy(piece->data + piece->size, message, (size_t)size);
        piece->starts[piece->count++] = piece->size;
        piece->size += size;
        libpq->free_memory(message);
    }
    return FULL;
}

/* Values */

static inline void put_null(Column *column, int64_t row) {
    column->nulls++;
    if (!column->values)
        return;
    column->validity[row >> 3] &= (uint8_t)~(1 << (row & 7));
    if (column->kind == TEXT)
        column->offsets[row + 1] = (int32_t)column->bytes;
    else
        memset(column->values + row * WIDTHS[column->kind], 0, (size_t)WIDTHS[column->kind]);
}

static inline void put_text(Column *column, int64_t row, const uint8_t *value, int64_t length) {
    if (column->values) {
        memcpy(column->values + column->bytes, value, (size_t)length);
        column->offsets[row + 1] = (int32_t)(column->bytes + length);
    }
    column->bytes += length;
}

/* A count of base-10,000 digits, the first one's weight, a sign, a scale, and the digits. */
static int decimal_of(const uint8_t *value, int64_t length, int scale, int64_t *result) {
    if (length < 8 || length != 8 + 2 * (int64_t)read_16(value))
        return MALFORMED;
    int count = read_16(value), weight = (int16_t)read_16(value + 2), sign = read_16(value + 4);
    int places = (scale + 3) / 4, missing = weight + places + 1 - count;
    if ((sign != 0 && sign != NEGATIVE) || scale < 0 || scale > MOST_SCALE || (count && (missing < 0 || missing > 4)))
        return UNUSUAL;
    int64_t total = 0;
    for (int n = 0; n < (count ? count + missing : 0); n++) {
        int digit = n < count ? read_16(value + 8 + 2 * n) : 0;
        if (digit > 9999 || __builtin_mul_overflow(total, 10000, &total) || __builtin_add_overflow(total, digit, &total))
            return UNUSUAL;
    }
    static const int64_t SPARE[] = {1, 10, 100, 1000};
    total /= SPARE[4 * places - scale];
    *result = sign ? -total : total;
    return DECODED;
}

static inline int put_fixed(Column *column, int64_t row, const uint8_t *value, int64_t length) {
    if (column->kind != DECIMAL && length != WIDTHS[column->kind])
        return MALFORMED;
    if (!column->values)
        return DECODED;
    uint8_t *into = column->values + row * WIDTHS[column->kind];
    switch (column->kind) {
    case BYTES_1:
        *into = *value != 0;
        break;
    case BYTES_2:
        *(uint16_t *)into = read_16(value);
        break;
    case BYTES_4:
        *(uint32_t *)into = read_32(value);
        break;
    case BYTES_8:
        *(uint64_t *)into = read_64(value);
        break;
    case UUID:
        memcpy(into, value, 16);
        break;
    case DATE: {
        int32_t day = (int32_t)read_32(value);
        if (day < FIRST_DAY || day >= END_DAY)
            return UNUSUAL;
        *(int32_t *)into = day + EPOCH_DAYS;
        break;
    }
    case TIME: {
        int64_t time = (int64_t)read_64(value);
        if (time < FIRST_DAY * DAY_MICROS || time >= END_DAY * DAY_MICROS)
            return UNUSUAL;
        *(int64_t *)into = time + EPOCH_DAYS * DAY_MICROS;
        break;
    }
    default: {
        int64_t *halves = (int64_t *)into;
        int outcome = decimal_of(value, length, column->scale, halves);
        if (outcome != DECODED)
            return outcome;
        halves[1] = halves[0] < 0 ? -1 : 0;
    }
    }
    return DECODED;
}

/* Rows */

static int begin(int64_t size, int64_t rows, Column *columns, int64_t width) {
    for (Column *column = columns; column < columns + width; column++) {
        if (column->kind < 0 || column->kind >= KINDS)
            return MALFORMED;
        if (column->values && column->nulls)
            memset(column->validity, 0xFF, (size_t)(rows + 7) / 8);
        if (column->values && column->kind == TEXT)
            column->offsets[0] = 0;
        column->bytes = column->nulls = 0;
    }
    return size <= INT32_MAX ? DECODED : MALFORMED; /* which keeps Arrow's offsets in range */
}

/* Each row is its number of fields, and then each field's length and bytes. The rows lie end to end from `at`. */
int wire_copy_rows(const uint8_t *data, int64_t size, int64_t at, int64_t rows, Column *columns, int64_t width) {
    if (at < 0 || begin(size, rows, columns, width) != DECODED)
        return MALFORMED;
    for (int64_t row = 0; row < rows; row++) {
        if (size - at < 2 || read_16(data + at) != width)
            return MALFORMED;
        at += 2;
        for (Column *column = columns; column < columns + width; column++) {
            if (size - at < 4)
                return MALFORMED;
            int64_t length = (int32_t)read_32(data + at);
            at += 4;
            if (length == -1) {
                put_null(column, row);
                continue;
            }
            if (length < 0 || length > size - at)
                return MALFORMED;
            if (column->kind == TEXT) {
                put_text(column, row, data + at, length);
            } else {
                int outcome = put_fixed(column, row, data + at, length);
                if (outcome != DECODED)
                    return outcome;
            }
            at += length;
        }
    }
    return DECODED;
}

/* Each tuple is its kind, its number of values, and then each value's tag. Text has a length and bytes after its tag.
 * The tuples are in order. `tags` gets `rows` bytes for each column, and `ends` where each tuple ends. */
int wire_tuples(
    const uint8_t *data, int64_t size, const int64_t *starts, int64_t rows, Column *columns, int64_t width,
    uint8_t *tags, int64_t *ends
) {
    int64_t at = 0;
    if (begin(size, rows, columns, width) != DECODED)
        return MALFORMED;
    for (int64_t row = 0; row < rows; row++) {
        if (starts[row] < at || size - starts[row] < 3 || read_16(data + starts[row] + 1) != width)
            return MALFORMED;
        at = starts[row] + 3;
        for (int64_t n = 0; n < width; n++) {
            if (at >= size)
                return MALFORMED;
            int64_t length = -1;
            if ((tags[n * rows + row] = data[at++]) == 't') {
                if (size - at < 4 || (length = read_32(data + at)) > size - at - 4)
                    return MALFORMED;
                at += 4 + length;
            }
            if (columns[n].kind != TEXT)
                continue;
            if (length < 0)
                put_null(&columns[n], row);
            else
                put_text(&columns[n], row, data + at - length, length);
        }
        ends[row] = at;
    }
    return DECODED;
}

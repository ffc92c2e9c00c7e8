/* The copy loops that numpy cannot run without returning to Python for every row, a sort and a search.
 * interleaved.py, files.py and sorting.py say what they do, and do the same without this module.
 * None holds the GIL. */
#define _GNU_SOURCE
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __x86_64__
#include <emmintrin.h>
#endif

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { TILE = 64, RUNS = 16, LINE = 64, PREFETCH_BYTES = 512, STREAMED_BYTES = 1 << 20, CHANGED = -1 };

typedef struct { int64_t start, stop, address; } Part;
typedef struct { int64_t offset, width; Py_buffer column; } Field;
typedef struct { int64_t file, offset, length, target; } Range;
typedef struct { int64_t size, mtime_ns, inode; } Stamp;

#define COUNT(buffer, type) ((buffer).len / (Py_ssize_t)sizeof(type))
#define EACH_OF(count) _Pragma("GCC unroll 8") for (Py_ssize_t i = 0; i < (count); i++)
/* A constant width lets the compiler turn memcpy into one move. */
#define FOR_WIDTH(width, loop) \
    switch (width) { \
    case 1: loop(1); break; \
    case 2: loop(2); break; \
    case 4: loop(4); break; \
    case 8: loop(8); break; \
    default: loop(width); \
    }

static const Part *find_part(const Part *part, Py_ssize_t count, int64_t row) {
    if (count == 0) return NULL;
    while (count > 1) {
        Py_ssize_t half = count / 2;
        part += part[half].start <= row ? half : 0;
        count -= half;
    }
    return row < part->start || row >= part->stop ? NULL : part;
}

static const char *find_row(const Part *parts, Py_ssize_t count, int64_t row, int64_t stride) {
    const Part *part = find_part(parts, count, row);
    return part ? (const char *)(intptr_t)part->address + (row - part->start) * stride : NULL;
}

static int mostly_consecutive(const int64_t *row, Py_ssize_t total) {
    int following = 0;
    for (Py_ssize_t i = 1; i < TILE && i < total; i++) following += row[i] == row[i - 1] + 1;
    return following >= TILE / 2 - 1;
}

/* Whole records that come in runs, as a context's do, with one copy for each run. Returns as `gather` does. */
static Py_ssize_t gather_runs(const Part *parts, Py_ssize_t part_count, const int64_t *row, Py_ssize_t total,
                              int64_t stride, char *out) {
    struct { const char *from; Py_ssize_t at, count; } runs[RUNS];
    for (Py_ssize_t at = 0; at < total;) {
        int found = 0;
        for (; found < RUNS && at < total; at += runs[found++].count) {
            const Part *part = find_part(parts, part_count, row[at]);
            if (!part) return at;
            Py_ssize_t count = 1;
            while (at + count < total && row[at + count] == row[at] + count && row[at] + count < part->stop) count++;
            runs[found].from = (const char *)(intptr_t)part->address + (row[at] - part->start) * stride;
            runs[found].at = at, runs[found].count = count;
            for (int64_t byte = 0; byte < count * stride && byte < 2 * PREFETCH_BYTES; byte += LINE)
                __builtin_prefetch(runs[found].from + byte);
        }
        for (int n = 0; n < found; n++) memcpy(out + runs[n].at * stride, runs[n].from, runs[n].count * stride);
    }
    return -1;
}

static void release_fields(Field *fields, Py_ssize_t count) {
    while (count) PyBuffer_Release(&fields[--count].column);
    PyMem_Free(fields);
}

/* From a tuple of (offset in the record, C-contiguous array of `rows` rows). NULL if one does not fit. */
static Field *fields_of(PyObject *pairs, Py_ssize_t rows, int64_t stride, int flags) {
    Field *fields = PyMem_Calloc(PyTuple_Size(pairs) + 1, sizeof(Field));
    if (!fields) return (Field *)PyErr_NoMemory();
    for (Py_ssize_t f = 0; f < PyTuple_Size(pairs); f++) {
        PyObject *array;
        long long offset;
        if (PyArg_ParseTuple(PyTuple_GetItem(pairs, f), "LO", &offset, &array) &&
            !PyObject_GetBuffer(array, &fields[f].column, flags)) {
            fields[f].offset = offset, fields[f].width = rows ? fields[f].column.len / rows : 0;
            if (PyObject_Length(array) == rows && offset >= 0 && offset <= stride - fields[f].width) continue;
            PyErr_SetString(PyExc_ValueError, "A field does not fit its records.");
        }
        release_fields(fields, f + 1);
        return NULL;
    }
    return fields;
}

/* Streaming stores pass by the CPU's caches, and so need not first fetch what they overwrite. That pays for
 * outputs which are too large to stay there. Each function returns 0 if it leaves the copy to its caller. */
#ifdef __x86_64__
#define END_STREAM _mm_sfence
typedef int32_t __attribute__((aligned(1), may_alias)) Any32;
typedef int64_t __attribute__((aligned(1), may_alias)) Any64;
#define AT(bits, row) (*(const Any##bits *)(from[row] + offset))
static inline int stream_field(char *to, const char **from, int64_t offset, int64_t width) {
    if ((intptr_t)to % LINE || (width != 4 && width != 8)) return 0;
    __m128i *out = (__m128i *)to;
    for (int i = 0; width == 4 && i < TILE; i += 4)
        _mm_stream_si128(out++, _mm_set_epi32(AT(32, i + 3), AT(32, i + 2), AT(32, i + 1), AT(32, i)));
    for (int i = 0; width == 8 && i < TILE; i += 2)
        _mm_stream_si128(out++, _mm_set_epi64x(AT(64, i + 1), AT(64, i)));
    return 1;
}

static inline int stream_bytes(char *to, const char *from, int64_t length) {
    if (((intptr_t)to | length) % 16) return 0;
    for (int64_t at = 0; at < length; at += 16)
        _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    return 1;
}
#else
#define END_STREAM()
#define stream_field(...) 0
#define stream_bytes(...) 0
#endif

static PyObject *gather(PyObject *self, PyObject *args) {
    Py_buffer parts, rows;
    PyObject *pairs;
    long long given_stride;
    if (!PyArg_ParseTuple(args, "y*Ly*O!", &parts, &given_stride, &rows, &PyTuple_Type, &pairs)) return NULL;
    const int64_t stride = given_stride; /* a copy, so that the compiler need not reload it after each write */
    const int64_t *row = rows.buf;
    Py_ssize_t total = COUNT(rows, int64_t), field_count = PyTuple_Size(pairs), missing = -1;
    Field *fields = fields_of(pairs, total, stride, PyBUF_WRITABLE);

    Py_BEGIN_ALLOW_THREADS
    int in_runs = fields && field_count == 1 && fields->width == stride && mostly_consecutive(row, total);
    if (in_runs) missing = gather_runs(parts.buf, COUNT(parts, Part), row, total, stride, fields->column.buf);
    /* Rows go a tile at a time, so that each is fetched from memory once for all its fields.
     * The next tile's rows are asked for between the fields of this one, so fetching overlaps copying. */
    const char *tiles[2][TILE];
    int count = 0, streamed = total * stride >= STREAMED_BYTES;
    for (Py_ssize_t at = -TILE; fields && !in_runs && at < total && missing < 0; at += TILE) {
        const char **from = tiles[at / TILE & 1], **next = tiles[~(at / TILE) & 1];
        int coming = 0, asked = 0;
        for (; coming < TILE && at + TILE + coming < total && missing < 0; coming++)
            if (!(next[coming] = find_row(parts.buf, COUNT(parts, Part), row[at + TILE + coming], stride)))
                missing = at + TILE + coming;
        for (Py_ssize_t f = 0; f < field_count && count && missing < 0; f++) {
            for (; stride <= PREFETCH_BYTES && asked * field_count < (f + 1) * coming; asked++)
                for (intptr_t line = (intptr_t)next[asked] & -LINE; line < (intptr_t)next[asked] + stride; line += LINE)
                    __builtin_prefetch((const void *)line);
            const int64_t offset = fields[f].offset, width = fields[f].width;
            char *to = (char *)fields[f].column.buf + at * width;
            if (streamed && count == TILE && stream_field(to, from, offset, width)) continue;
#define GATHER(width) EACH_OF(count) memcpy(to + i * (width), from[i] + offset, width)
            FOR_WIDTH(width, GATHER)
        }
        count = coming;
    }
    END_STREAM();
    Py_END_ALLOW_THREADS

    PyBuffer_Release(&parts);
    PyBuffer_Release(&rows);
    if (!fields) return NULL;
    release_fields(fields, field_count);
    return PyLong_FromSsize_t(missing);
}

static PyObject *interleave(PyObject *self, PyObject *args) {
    Py_buffer records;
    PyObject *pairs;
    Py_ssize_t total;
    if (!PyArg_ParseTuple(args, "w*nO!", &records, &total, &PyTuple_Type, &pairs)) return NULL;
    const int64_t stride = total ? records.len / total : 0;
    Py_ssize_t field_count = PyTuple_Size(pairs);
    Field *fields = fields_of(pairs, total, stride, PyBUF_SIMPLE);

    Py_BEGIN_ALLOW_THREADS
    char staged[TILE * PREFETCH_BYTES]; /* a tile of small records, which is put together here and then streamed */
    int streamed = records.len >= STREAMED_BYTES && stride <= PREFETCH_BYTES;
    for (Py_ssize_t at = 0; fields && at < total; at += TILE) {
        int count = total - at < TILE ? (int)(total - at) : TILE;
        char *tile = (char *)records.buf + at * stride;
        for (Py_ssize_t f = 0; f < field_count; f++) {
            const int64_t width = fields[f].width;
            const char *from = (const char *)fields[f].column.buf + at * width;
            char *to = (streamed ? staged : tile) + fields[f].offset;
            /* A table has more columns than the CPU can follow by itself, so the next tile is asked for. */
            for (int byte = 0; width <= 8 && byte < TILE * width; byte += LINE)
                __builtin_prefetch(from + TILE * width + byte);
#define SPREAD(width) EACH_OF(count) memcpy(to + i * stride, from + i * (width), width)
            FOR_WIDTH(width, SPREAD)
        }
        if (streamed && !stream_bytes(tile, staged, count * stride)) memcpy(tile, staged, count * stride);
    }
    END_STREAM();
    Py_END_ALLOW_THREADS

    PyBuffer_Release(&records);
    if (!fields) return NULL;
    release_fields(fields, field_count);
    Py_RETURN_NONE;
}

/* Many searches take each step together, so that none waits for memory or for a guess at a branch. */
static PyObject *last_at_or_before(PyObject *self, PyObject *args) {
    Py_buffer edges, values, out;
    if (!PyArg_ParseTuple(args, "y*y*w*", &edges, &values, &out)) return NULL;
    const int64_t *edge = edges.buf;
    Py_ssize_t total = COUNT(*(values.len < out.len ? &values : &out), int64_t);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; at < total; at += TILE) {
        const int64_t *value = (const int64_t *)values.buf + at;
        int64_t found[TILE], count = total - at < TILE ? total - at : TILE;
        for (int i = 0; i < count; i++) found[i] = -1;
        for (int64_t left = COUNT(edges, int64_t) + 1, half; (half = left / 2); left -= half)
            for (int i = 0; i < count; i++) found[i] += half & -(int64_t)(edge[found[i] + half] <= value[i]);
        memcpy((int64_t *)out.buf + at, found, count * sizeof *found);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&edges);
    PyBuffer_Release(&values);
    PyBuffer_Release(&out);
    Py_RETURN_NONE;
}

/* The caller has checked the ranges. */
static PyObject *copy_ranges(PyObject *self, PyObject *args) {
    typedef struct { int64_t from, to, length; } Copy;
    Py_buffer source, out, ranges;
    if (!PyArg_ParseTuple(args, "y*w*y*", &source, &out, &ranges)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (const Copy *copy = ranges.buf, *end = copy + COUNT(ranges, Copy); copy < end; copy++)
        memcpy((char *)out.buf + copy->to, (const char *)source.buf + copy->from, copy->length);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&source);
    PyBuffer_Release(&out);
    PyBuffer_Release(&ranges);
    Py_RETURN_NONE;
}

/* Copies `from` to `to`, in order of the `bits` bits that follow the highest `skipped`.
 * Afterwards `ends` says where in `to` each value of those bits ends. */
static void sort_by_bits(const uint64_t *from, uint64_t *to, Py_ssize_t count, int skipped, int bits,
                         uint32_t *ends) {
    memset(ends, 0, sizeof(*ends) << bits);
    for (Py_ssize_t i = 0; i < count; i++) ends[from[i] << skipped >> (64 - bits)]++;
    for (uint32_t bucket = 0, start = 0; bucket < UINT32_C(1) << bits; bucket++) {
        uint32_t size = ends[bucket];
        ends[bucket] = start;
        start += size;
    }
    for (Py_ssize_t i = 0; i < count; i++) to[ends[from[i] << skipped >> (64 - bits)]++] = from[i];
}

static void insertion_sort(uint64_t *values, Py_ssize_t count) {
    for (Py_ssize_t i = 1; i < count; i++) {
        uint64_t value = values[i];
        Py_ssize_t at = i;
        for (; at && values[at - 1] > value; at--) values[at] = values[at - 1];
        values[at] = value;
    }
}

/* The highest bits part the hashes into buckets that fit the CPU's cache. In a bucket the next bits put each
 * hash in or near its place, which leaves the insertion sort almost nothing to do. */
static PyObject *sort_hashes(PyObject *self, PyObject *args) {
    enum { COARSE_BITS = 8, MOST_FINE_BITS = 16 };
    Py_buffer hashes, spare;
    if (!PyArg_ParseTuple(args, "w*w*", &hashes, &spare)) return NULL;
    Py_ssize_t count = COUNT(hashes, uint64_t);
    int fine_bits = 1;
    while (fine_bits < MOST_FINE_BITS && count >> (COARSE_BITS + fine_bits - 1)) fine_bits++;
    uint32_t ends[1 << COARSE_BITS], *fine_ends = malloc(sizeof(uint32_t) << fine_bits);
    int can = fine_ends && spare.len == hashes.len && count <= UINT32_MAX;

    Py_BEGIN_ALLOW_THREADS
    if (can) sort_by_bits(hashes.buf, spare.buf, count, 0, COARSE_BITS, ends);
    for (uint32_t bucket = 0, start = 0; can && bucket < 1 << COARSE_BITS; start = ends[bucket++]) {
        uint64_t *sorted = (uint64_t *)hashes.buf + start;
        uint32_t size = ends[bucket] - start;
        sort_by_bits((uint64_t *)spare.buf + start, sorted, size, COARSE_BITS, fine_bits, fine_ends);
        insertion_sort(sorted, size);
    }
    Py_END_ALLOW_THREADS

    free(fine_ends);
    PyBuffer_Release(&hashes);
    PyBuffer_Release(&spare);
    return PyBool_FromLong(can);
}

/* 0, an errno, or CHANGED if the file ends early. `cold` is set if the page cache lacks some of it. */
static int read_fully(int fd, char *to, int64_t length, int64_t offset, int *cold) {
    while (length > 0) {
        ssize_t got;
#ifdef RWF_NOWAIT
        struct iovec vector = {to, (size_t)length};
        if (cold) {
            if ((got = preadv2(fd, &vector, 1, offset, RWF_NOWAIT)) <= 0) return *cold = 1, 0;
        } else
#endif
            got = pread(fd, to, (size_t)length, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got ? errno : CHANGED;
        to += got, offset += got, length -= got;
    }
    return 0;
}

static int matches(const struct stat *now, const Stamp *stamp) {
    int64_t mtime_ns = now->st_mtim.tv_sec * INT64_C(1000000000) + now->st_mtim.tv_nsec;
    int64_t inode = (int64_t)(((uint64_t)now->st_ino ^ (uint64_t)now->st_dev << 32) & INT64_MAX);
    return now->st_size == stamp->size && mtime_ns == stamp->mtime_ns && inode == stamp->inode;
}

/* Reads one file's head and a run of its ranges, and then checks that it is still the pinned version. */
static int read_file(const char *path, int fd, const Stamp *stamp, const Range *range, Py_ssize_t count,
                     char *out, char *head, int64_t head_bytes, int *cold) {
    if (path && (fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) return errno;
    int error = read_fully(fd, head, head_bytes, 0, cold);
    for (Py_ssize_t i = 0; i < count && !error; i++)
        error = read_fully(fd, out + range[i].target, range[i].length, range[i].offset, cold);
    if (!path) return error;
    struct stat now;
    if (!error && fstat(fd, &now)) error = errno;
    else if (!error && !matches(&now, stamp)) error = CHANGED;
    close(fd);
    return error;
}

static PyObject *read_ranges(PyObject *self, PyObject *args) {
    PyObject *files, *result = NULL;
    Py_buffer stamps, ranges, out, heads;
    if (!PyArg_ParseTuple(args, "O!y*y*w*w*", &PyTuple_Type, &files, &stamps, &ranges, &out, &heads)) return NULL;
    const Range *range = ranges.buf;
    Py_ssize_t total = COUNT(ranges, Range), file_count = PyTuple_Size(files), failed = 0;
    Py_ssize_t head_bytes = file_count ? heads.len / file_count : 0;
    struct { const char *path; int fd; } *file = calloc(file_count + 1, sizeof *file);
    int *cold = calloc(total + 1, sizeof *cold), error = 0;
    if (!file || !cold) {
        PyErr_NoMemory();
        goto done;
    }
    for (Py_ssize_t i = 0; i < file_count; i++) {
        PyObject *item = PyTuple_GetItem(files, i);
        if (PyBytes_Check(item)) file[i].path = PyBytes_AsString(item);
        else if ((file[i].fd = (int)PyLong_AsLong(item)) == -1 && PyErr_Occurred()) goto done;
    }
    for (Py_ssize_t i = 0; i < total; i++)
        if (range[i].file < 0 || range[i].file >= file_count ||
            (file[range[i].file].path && range[i].file >= COUNT(stamps, Stamp)) ||
            range[i].length < 0 || range[i].target < 0 || range[i].length > out.len - range[i].target) {
            PyErr_SetString(PyExc_IndexError, "A range lies outside its files or its buffer.");
            goto done;
        }

    Py_BEGIN_ALLOW_THREADS
    /* The first pass waits for no disk, but sets all the missing pages loading at once.
     * The second waits for them, so a cold disk sees a deep queue from a single thread. */
    for (int pass = total > 1 ? 0 : 1; pass < 2 && !error; pass++)
        for (Py_ssize_t at = 0, end; at < total && !error; at = end) {
            failed = range[at].file;
            for (end = at + 1; end < total && range[end].file == failed;) end++;
            if (pass == 0 || total == 1 || cold[at])
                error = read_file(file[failed].path, file[failed].fd, (const Stamp *)stamps.buf + failed,
                                  range + at, end - at, out.buf, (char *)heads.buf + failed * head_bytes,
                                  head_bytes, pass ? NULL : cold + at);
        }
    Py_END_ALLOW_THREADS
    result = error ? Py_BuildValue("ni", failed, error) : Py_NewRef(Py_None);

done:
    free(file);
    free(cold);
    PyBuffer_Release(&stamps);
    PyBuffer_Release(&ranges);
    PyBuffer_Release(&out);
    PyBuffer_Release(&heads);
    return result;
}

static PyMethodDef methods[] = {
    {"copy_ranges", copy_ranges, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"interleave", interleave, METH_VARARGS, NULL},
    {"last_at_or_before", last_at_or_before, METH_VARARGS, NULL},
    {"read_ranges", read_ranges, METH_VARARGS, NULL},
    {"sort_hashes", sort_hashes, METH_VARARGS, NULL},
    {NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }

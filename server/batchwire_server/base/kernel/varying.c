/* Turns Arrow columns into packed rows, and back. varying.py says what for. Neither holds the GIL.
 *
 * A row is its columns' cells, one after another. A cell is a run of one value, and a run of values is:
 *   a byte that says whether any is null, and if so a bit for each;
 *   then their bytes or bits, or for lists each one's length as a varint;
 *   then a run for each child.
 * An empty run takes no room. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { NOTHING, RAW, FIXED, BITS, LIST, FIXED_LIST, STRUCT };
enum { AHEAD = 8, LINE = 64, PREFETCH_BYTES = 1024 };

/* One array. Its children follow it, and `span` counts it with all its descendants. */
typedef struct {
    int64_t kind, width, span;
    int64_t validity, data, offset, length; /* the first two are addresses */
    int64_t filled, nulls;                  /* so far, in unpacking */
} Node;
typedef struct { uint32_t start, length; } Place;
typedef struct { const uint8_t *at, *end; } Input;

#define COUNT(buffer, type) ((buffer).len / (Py_ssize_t)sizeof(type))
#define BYTES(address) ((uint8_t *)(intptr_t)(address))
#define BIT(bits, i) ((bits)[(i) >> 3] >> ((i) & 7) & 1)

static inline int64_t offset_at(const Node *node, int64_t i) {
    return node->width == 4 ? ((const int32_t *)BYTES(node->data))[i] : ((const int64_t *)BYTES(node->data))[i];
}

static int64_t put_bits(const uint8_t *bits, int64_t first, int64_t count, uint8_t *out, int64_t at) {
    if (out) {
        memset(out + at, 0, (count + 7) / 8);
        for (int64_t i = 0; i < count; i++) out[at + i / 8] |= BIT(bits, first + i) << (i & 7);
    }
    return at + (count + 7) / 8;
}

/* Writes a run at `out + at`, or with no `out` only measures it. Returns its end, or -1 if it is out of bounds. */
static int64_t put(const Node *node, int64_t start, int64_t count, uint8_t *out, int64_t at) {
    if (!count || node->kind == NOTHING) return at;
    if (start < 0 || count < 0 || start > node->length - count) return -1;
    int64_t first = node->offset + start;
    if (node->kind != RAW) {
        int any = 0;
        for (int64_t i = 0; node->validity && i < count && !any; i++) any = !BIT(BYTES(node->validity), first + i);
        if (out) out[at] = any;
        at = any ? put_bits(BYTES(node->validity), first, count, out, at + 1) : at + 1;
    }
    switch (node->kind) {
    case BITS: return put_bits(BYTES(node->data), first, count, out, at);
    case FIXED_LIST: return put(node + 1, first * node->width, count * node->width, out, at);
    case STRUCT:
        for (const Node *child = node + 1; child < node + node->span && at >= 0; child += child->span)
            at = put(child, start, count, out, at);
        return at;
    case LIST: {
        int64_t begin = offset_at(node, first), end = begin;
        for (int64_t i = 1; i <= count; i++) {
            int64_t next = offset_at(node, first + i);
            if (end < 0 || next < end) return -1;
            uint64_t length = next - end;
            for (; length > 127; length >>= 7, at++)
                if (out) out[at] = length | 128;
            if (out) out[at] = length;
            at++, end = next;
        }
        return put(node + 1, begin, end - begin, out, at);
    }
    default:
        if (out && node->width) memcpy(out + at, BYTES(node->data) + first * node->width, count * node->width);
        return at + count * node->width;
    }
}

static inline const uint8_t *next_bytes(Input *in, int64_t count, int64_t width) {
    int64_t size;
    if (__builtin_mul_overflow(count, width, &size) || size > in->end - in->at) return NULL;
    in->at += size;
    return in->at - size;
}

/* Appends a run to the node, or only counts it if the node has no buffers. Returns 0 if it is malformed. */
static int get(Node *node, int64_t count, Input *in) {
    if (!count) return 1;
    int64_t first = node->filled;
    if (count < 0 || count > node->length - first) return 0;
    node->filled += count;
    uint8_t *validity = BYTES(node->validity), *data = BYTES(node->data);
    const uint8_t *from;
    if (node->kind == NOTHING) return 1;
    if (node->kind != RAW) {
        if (!(from = next_bytes(in, 1, 1))) return 0;
        if (*from) {
            if (!(from = next_bytes(in, (count + 7) / 8, 1))) return 0;
            for (int64_t i = 0, to = first; i < count; i++, to++) {
                node->nulls += !BIT(from, i);
                if (validity) validity[to >> 3] &= ~(!BIT(from, i) << (to & 7));
            }
        }
    }
    switch (node->kind) {
    case BITS:
        if (!(from = next_bytes(in, (count + 7) / 8, 1))) return 0;
        for (int64_t i = 0, to = first; data && i < count; i++, to++) data[to >> 3] |= BIT(from, i) << (to & 7);
        return 1;
    case FIXED_LIST: return !__builtin_mul_overflow(count, node->width, &count) && get(node + 1, count, in);
    case STRUCT:
        for (Node *child = node + 1; child < node + node->span; child += child->span)
            if (!get(child, count, in)) return 0;
        return 1;
    case LIST: {
        int64_t total = 0;
        for (int64_t i = 1; i <= count; i++) {
            int64_t length = 0;
            for (int shift = 0;; shift += 7) {
                if (shift > 42 || !(from = next_bytes(in, 1, 1))) return 0;
                length |= (int64_t)(*from & 127) << shift;
                if (*from < 128) break;
            }
            if ((total += length) > node[1].length - node[1].filled) return 0;
            if (data && node->width == 4) ((int32_t *)data)[first + i] = (int32_t)(node[1].filled + total);
            else if (data) ((int64_t *)data)[first + i] = node[1].filled + total;
        }
        return get(node + 1, total, in);
    }
    default:
        if (!(from = next_bytes(in, count, node->width))) return 0;
        if (data) memcpy(data + first * node->width, from, count * node->width);
        return 1;
    }
}

/* pack(nodes, places, out): the size of the rows, or -1. With an empty `out` it only measures them. */
static PyObject *pack(PyObject *self, PyObject *args) {
    Py_buffer nodes, places, out;
    if (!PyArg_ParseTuple(args, "y*w*w*", &nodes, &places, &out)) return NULL;
    const Node *top = nodes.buf, *end = top + COUNT(nodes, Node);
    Place *place = places.buf;
    int64_t at = 0;

    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < COUNT(places, Place) && at >= 0; row++) {
        int64_t start = at;
        if (out.len && (place[row].start != start || place[row].length > out.len - start)) at = -1;
        for (const Node *node = top; node < end && at >= 0; node += node->span)
            at = put(node, row, 1, out.len ? out.buf : NULL, at);
        place[row] = (Place){(uint32_t)start, (uint32_t)(at - start)};
    }
    Py_END_ALLOW_THREADS

    PyBuffer_Release(&nodes);
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    return PyLong_FromLongLong(at);
}

/* unpack(nodes, addresses, lengths): whether every row was well formed. */
static PyObject *unpack(PyObject *self, PyObject *args) {
    Py_buffer nodes, addresses, lengths;
    if (!PyArg_ParseTuple(args, "w*y*y*", &nodes, &addresses, &lengths)) return NULL;
    Node *top = nodes.buf, *end = top + COUNT(nodes, Node);
    const int64_t *address = addresses.buf, *length = lengths.buf;
    Py_ssize_t rows = COUNT(addresses, int64_t);
    int sound = addresses.len == lengths.len;

    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < rows && sound; row++) {
        if (row + AHEAD < rows)
            for (int64_t byte = 0; byte < length[row + AHEAD] + LINE - 1 && byte < PREFETCH_BYTES; byte += LINE)
                __builtin_prefetch(BYTES(address[row + AHEAD]) + byte);
        Input in = {BYTES(address[row]), BYTES(address[row]) + length[row]};
        for (Node *node = top; node < end && sound; node += node->span) sound = get(node, 1, &in);
        sound &= in.at == in.end;
    }
    Py_END_ALLOW_THREADS

    PyBuffer_Release(&nodes);
    PyBuffer_Release(&addresses);
    PyBuffer_Release(&lengths);
    return PyBool_FromLong(sound);
}

static PyMethodDef methods[] = {
    {"pack", pack, METH_VARARGS, NULL},
    {"unpack", unpack, METH_VARARGS, NULL},
    {NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_varying", NULL, 0, methods};

PyMODINIT_FUNC PyInit__varying(void) { return PyModule_Create(&module); }

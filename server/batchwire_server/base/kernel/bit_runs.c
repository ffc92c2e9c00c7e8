/* Reads numbers that are stored as runs, each of one repeated value or of bit-packed ones, which is how
 * parquet stores levels and dictionary indices. formats/parquet/pages.py calls it, with bytes that may be
 * damaged in any way. Neither function holds the GIL. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This module is for little-endian machines. Others do without it."
#endif

typedef struct {
    const uint8_t *at, *end;
    int bits;              /* of each value, from 0 to 32 */
    int64_t left;          /* values still wanted after this run */
    int64_t count;         /* in this run */
    const uint8_t *packed; /* its values, or NULL if they are all `value` */
    uint32_t value;
} Runs;

/* Moves to the next run. Returns 0 if there is none, or its values are not all there. */
static int next_run(Runs *runs) {
    uint64_t head = 0;
    for (int shift = 0;; shift += 7) {
        if (runs->at == runs->end || shift > 28) return 0;
        head |= (uint64_t)(*runs->at & 127) << shift;
        if (*runs->at++ < 128) break;
    }
    int64_t count = head & 1 ? (head >> 1) * 8 : head >> 1;
    if (!count || count > (head & 1 ? INT32_MAX : runs->left)) return 0; /* only packed runs are padded */
    runs->count = count < runs->left ? count : runs->left;
    runs->left -= runs->count;
    int64_t size = ((head & 1 ? runs->count : 1) * runs->bits + 7) / 8;
    if (size > runs->end - runs->at) return 0;
    runs->packed = head & 1 ? runs->at : NULL;
    runs->value = 0;
    if (!runs->packed) memcpy(&runs->value, runs->at, size);
    runs->at += size;
    return 1;
}

/* Value `i` of a bit-packed run. */
static inline uint32_t unpacked(const Runs *runs, int64_t i) {
    uint64_t word = 0, bit = (uint64_t)i * runs->bits;
    const uint8_t *from = runs->packed + bit / 8;
    if (runs->end - from >= 8) memcpy(&word, from, 8);
    else memcpy(&word, from, runs->end - from);
    return word >> bit % 8 & ((UINT64_C(1) << runs->bits) - 1);
}

/* Eight values take a whole number of bytes. With `bits` and `width` constant, each costs a load, a shift and a
 * move. It may read eight bytes past the last. */
static inline __attribute__((always_inline)) int
look_up_eights(const uint8_t *from, int64_t eights, const char *entries, uint64_t size, char *to, int bits, int width) {
    for (; eights--; from += bits, to += 8 * width) {
        _Pragma("GCC unroll 8") for (int i = 0; i < 8; i++) {
            uint64_t word;
            memcpy(&word, from + i * bits / 8, 8);
            uint64_t index = word >> i * bits % 8 & ((UINT64_C(1) << bits) - 1);
            if (__builtin_expect(index >= size, 0)) return 0;
            memcpy(to + i * width, entries + index * width, width);
        }
    }
    return 1;
}

#define EIGHTS(n) case n: sound = look_up_eights(run.packed, done / 8, entries, size, to, n, width); break;
#define FOUR_EIGHTS(n) EIGHTS(n) EIGHTS(n + 1) EIGHTS(n + 2) EIGHTS(n + 3)

static inline __attribute__((always_inline)) int
look_up_all(Runs *state, const char *entries, uint64_t size, char *to, const int width) {
    while (state->left) {
        if (!next_run(state)) return 0;
        const Runs run = *state; /* a copy, which no write to `to` can be thought to change */
        int64_t done = run.packed && run.end - run.at >= 8 ? run.count / 8 * 8 : 0;
        int sound = 1;
        switch (run.bits) { /* These are the sizes of vocabularies. */
            FOUR_EIGHTS(11) FOUR_EIGHTS(15)
            default: sound = look_up_eights(run.packed, done / 8, entries, size, to, run.bits, width);
        }
        for (int64_t i = done; sound && i < run.count; i++) {
            uint64_t index = run.packed ? unpacked(&run, i) : run.value;
            if ((sound = index < size)) memcpy(to + i * width, entries + index * width, width);
        }
        if (!sound) return 0;
        to += run.count * width;
    }
    return 1;
}

/* look_up(data, bits, dictionary, width, out): fills `out` with the entries that `data` names, or is false. */
static PyObject *look_up(PyObject *self, PyObject *args) {
    Py_buffer data, dictionary, out;
    int bits, width, sound = 0;
    if (!PyArg_ParseTuple(args, "y*iy*iw*", &data, &bits, &dictionary, &width, &out)) return NULL;
    if (bits >= 0 && bits <= 32 && (width == 4 || width == 8) && out.len % width == 0) {
        Runs runs = {data.buf, (const uint8_t *)data.buf + data.len, bits, out.len / width};
        Py_BEGIN_ALLOW_THREADS
        sound = width == 4 ? look_up_all(&runs, dictionary.buf, dictionary.len / 4, out.buf, 4)
                           : look_up_all(&runs, dictionary.buf, dictionary.len / 8, out.buf, 8);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&dictionary);
    PyBuffer_Release(&out);
    return PyBool_FromLong(sound);
}

typedef struct { int64_t place, value; } Found;

static Py_ssize_t find_all(Runs *runs, uint32_t usual, int64_t first, Found *found, Py_ssize_t room) {
    Py_ssize_t count = 0;
    for (; runs->left; first += runs->count) {
        if (!next_run(runs)) return -1;
        for (int64_t i = 0; i < runs->count && (runs->packed || runs->value != usual); i++) {
            uint32_t value = runs->packed ? unpacked(runs, i) : runs->value;
            if (value == usual) continue;
            if (count == room) return -1;
            found[count++] = (Found){first + i, value};
        }
    }
    return runs->end - runs->at < runs->bits ? count : -1; /* nothing may follow but padding */
}

/* find_unusual(data, bits, count, usual, first, out): writes the place, counted from `first`, and the value
 * of each number that is not `usual`, as two int64. Returns how many, or -1 if they are damaged or too many. */
static PyObject *find_unusual(PyObject *self, PyObject *args) {
    Py_buffer data, out;
    int bits;
    unsigned int usual;
    long long count, first;
    Py_ssize_t found = -1;
    if (!PyArg_ParseTuple(args, "y*iLILw*", &data, &bits, &count, &usual, &first, &out)) return NULL;
    if (bits >= 0 && bits <= 32 && count >= 0) {
        Runs runs = {data.buf, (const uint8_t *)data.buf + data.len, bits, count};
        Py_BEGIN_ALLOW_THREADS
        found = find_all(&runs, usual, first, out.buf, out.len / (Py_ssize_t)sizeof(Found));
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return PyLong_FromSsize_t(found);
}

static PyMethodDef methods[] = {
    {"look_up", look_up, METH_VARARGS, NULL},
    {"find_unusual", find_unusual, METH_VARARGS, NULL},
    {NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_bit_runs", NULL, 0, methods};

PyMODINIT_FUNC PyInit__bit_runs(void) { return PyModule_Create(&module); }

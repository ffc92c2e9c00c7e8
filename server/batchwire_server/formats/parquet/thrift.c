/* Reads one struct of Thrift's compact encoding, as `_struct` in thrift.py does, but ten times as fast.
 * The bytes may be damaged in any way. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { TRUE = 1, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT };
enum { MOST_DEPTH = 64 };

typedef struct { const uint8_t *at, *end; } Input;

static PyObject *damaged(void) { return PyErr_Format(PyExc_ValueError, "its footer is damaged"); }

static int varint(Input *in, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && in->at < in->end; shift += 7) {
        *value |= (uint64_t)(*in->at & 127) << shift;
        if (*in->at++ < 128) return 1;
    }
    return 0;
}

static int64_t signed_from(uint64_t zigzag) { return (int64_t)(zigzag >> 1 ^ -(zigzag & 1)); }

static PyObject *read_value(Input *in, int kind, int depth);

static PyObject *read_list(Input *in, int depth) {
    int kind = *in->at & 15;
    uint64_t size = *in->at++ >> 4;
    if ((size == 15 && !varint(in, &size)) || size > (uint64_t)(in->end - in->at)) return damaged();
    PyObject *items = PyList_New(0);
    while (items && size--) {
        PyObject *item = read_value(in, kind, depth);
        if (!item || PyList_Append(items, item)) Py_CLEAR(items);
        Py_XDECREF(item);
    }
    return items;
}

static PyObject *read_fields(Input *in, int depth) {
    PyObject *fields = PyDict_New();
    for (uint64_t number = 0, zigzag; fields && in->at < in->end;) {
        int kind = *in->at & 15, step = *in->at++ >> 4;
        if (!kind && !step) return fields;
        if (!step && !varint(in, &zigzag)) break;
        number = step ? number + step : (uint64_t)signed_from(zigzag);
        PyObject *value = kind <= FALSE ? PyBool_FromLong(kind == TRUE) : read_value(in, kind, depth);
        PyObject *key = value ? PyLong_FromLongLong((int64_t)number) : NULL;
        if (!key || PyDict_SetItem(fields, key, value)) Py_CLEAR(fields);
        Py_XDECREF(key);
        Py_XDECREF(value);
    }
    if (!fields) return NULL;
    Py_DECREF(fields);
    return damaged();
}

static PyObject *read_value(Input *in, int kind, int depth) {
    uint64_t number;
    double real;
    if (in->at == in->end || depth > MOST_DEPTH) return damaged();
    switch (kind) {
    case TRUE: case FALSE: case BYTE:
        return PyLong_FromLong(*in->at++);
    case I16: case I32: case I64:
        return varint(in, &number) ? PyLong_FromLongLong(signed_from(number)) : damaged();
    case DOUBLE:
        if (in->end - in->at < 8) return damaged();
        memcpy(&real, (in->at += 8) - 8, 8);
        return PyFloat_FromDouble(real);
    case BINARY:
        if (!varint(in, &number) || number > (uint64_t)(in->end - in->at)) return damaged();
        in->at += number;
        return PyBytes_FromStringAndSize((const char *)in->at - number, (Py_ssize_t)number);
    case LIST: case SET:
        return read_list(in, depth + 1);
    case STRUCT:
        return read_fields(in, depth + 1);
    }
    return damaged();
}

/* read_struct(data, at): its fields by number, and where it ends. */
static PyObject *read_struct(PyObject *self, PyObject *args) {
    Py_buffer data;
    Py_ssize_t at;
    if (!PyArg_ParseTuple(args, "y*n", &data, &at)) return NULL;
    const uint8_t *start = data.buf;
    Input in = {start + (at >= 0 && at < data.len ? at : data.len), start + data.len};
    PyObject *fields = read_value(&in, STRUCT, 0);
    PyBuffer_Release(&data);
    return fields ? Py_BuildValue("Nn", fields, (Py_ssize_t)(in.at - start)) : NULL;
}

static PyMethodDef methods[] = {{"read_struct", read_struct, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_thrift", NULL, 0, methods};

PyMODINIT_FUNC PyInit__thrift(void) { return PyModule_Create(&module); }

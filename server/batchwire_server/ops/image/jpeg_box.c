/* Decodes one box of a JPEG with the system's libjpeg-turbo, without the GIL.
 *
 * Only the box goes through the inverse DCT and colour conversion. The entropy-coded data is still read
 * to its end, where damage shows, unless the caller knows it to be sound. At the first complaint, or
 * anything unusual, this declines, and decoding.py decodes the whole image. So it changes no pixel and
 * no verdict. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001002
#error "Partial decoding needs libjpeg-turbo 2.1.2 or later."
#endif

/* Upsampling blends neighbouring chroma, so pixels at the edge of what is decoded differ. */
enum { MARGIN = 8 };

typedef struct { unsigned top, left, height, width; } Box;
typedef struct { struct jpeg_error_mgr manager; jmp_buf escape; } Errors;

static void give_up(j_common_ptr info) { longjmp(((Errors *)info->err)->escape, 1); }

static void give_up_on_warning(j_common_ptr info, int level) {
    if (level < 0) give_up(info);
}

static int read_line(j_decompress_ptr info, JSAMPROW line) { return jpeg_read_scanlines(info, &line, 1) == 1; }

static int skip_to(j_decompress_ptr info, unsigned line) {
    if (info->output_scanline < line) jpeg_skip_scanlines(info, line - info->output_scanline);
    return info->output_scanline == line;
}

/* Line y of the box goes to out + y * stride, from the column that `*first` is set to. */
static int read_box(j_decompress_ptr info, Box box, J_COLOR_SPACE space, Py_buffer *out, size_t stride,
                    int sound, unsigned *first) {
    if (jpeg_read_header(info, TRUE) != JPEG_HEADER_OK) return 0;
    if (jpeg_has_multiple_scans(info) || info->arith_code || info->data_precision != 8) return 0;
    info->out_color_space = space;
    if (!jpeg_start_decompress(info)) return 0;
    size_t right = (size_t)box.left + box.width, bottom = (size_t)box.top + box.height;
    if (!box.width || !box.height || right > info->output_width || bottom > info->output_height) return 0;

    JDIMENSION left = box.left > MARGIN ? box.left - MARGIN : 0;
    JDIMENSION width = (right + MARGIN < info->output_width ? right + MARGIN : info->output_width) - left;
    jpeg_crop_scanline(info, &left, &width); /* widens it to whole blocks */
    if ((size_t)width * info->output_components > stride) return 0;
    if (stride > (size_t)out->len / (box.height + 1)) return 0;
    *first = left;

    JSAMPROW line = out->buf;
    if (!skip_to(info, box.top)) return 0;
    for (; info->output_scanline < bottom; line += stride)
        if (!read_line(info, line)) return 0;
    if (sound) return 1;
    /* Skipping the very last line would stop reading, so that one is decoded, below the box. */
    if (bottom < info->output_height && !(skip_to(info, info->output_height - 1) && read_line(info, line)))
        return 0;
    return jpeg_finish_decompress(info);
}

static int attempt(j_decompress_ptr info, Errors *errors, Py_buffer *data, Box box, J_COLOR_SPACE space,
                   Py_buffer *out, size_t stride, int sound, unsigned *first) {
    info->err = jpeg_std_error(&errors->manager);
    errors->manager.error_exit = give_up;
    errors->manager.emit_message = give_up_on_warning;
    if (setjmp(errors->escape)) return 0;
    jpeg_create_decompress(info);
    jpeg_mem_src(info, data->buf, data->len);
    return read_box(info, box, space, out, stride, sound, first);
}

static PyObject *decode(PyObject *self, PyObject *args) {
    Py_buffer data, out;
    Box box;
    const char *mode;
    Py_ssize_t stride;
    int sound;
    if (!PyArg_ParseTuple(args, "y*s(IIII)w*np", &data, &mode, &box.top, &box.left, &box.height, &box.width,
                          &out, &stride, &sound))
        return NULL;
    J_COLOR_SPACE space = !strcmp(mode, "RGB")    ? JCS_EXT_RGB
                          : !strcmp(mode, "BGR")  ? JCS_EXT_BGR
                          : !strcmp(mode, "RGBA") ? JCS_EXT_RGBA
                          : !strcmp(mode, "GRAY") ? JCS_GRAYSCALE
                                                  : JCS_UNKNOWN;
    unsigned first = 0;
    int done = 0;
    if (space != JCS_UNKNOWN) {
        Py_BEGIN_ALLOW_THREADS
        struct jpeg_decompress_struct info = {0};
        Errors errors;
        done = attempt(&info, &errors, &data, box, space, &out, (size_t)stride, sound, &first);
        jpeg_destroy_decompress(&info);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return done ? PyLong_FromUnsignedLong(first) : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"decode", decode, METH_VARARGS,
     "decode(data, mode, box, out, stride, sound): the column at which each line of `out` begins, or None.\n"
     "`out` has a line to spare."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg_box", .m_methods = methods};

PyMODINIT_FUNC PyInit__jpeg_box(void) { return PyModule_Create(&module); }

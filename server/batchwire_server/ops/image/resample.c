/* Antialiased resizing of 8-bit gray or colour pixels with AVX2, without the GIL.
 *
 * Every value equals Pillow's, so replicas with and without this module agree. That fixes the arithmetic:
 * weights have 22 binary places, and the result along one axis is rounded to bytes before the other's turn.
 * The processor multiplies pairs of 16-bit numbers, so each weight is split into a high and a low part. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))

/* Lines are resized across STRIP at a time. Each has a VECTOR of bytes after it, which may be overrun. */
enum { PLACES = 22, LOW_BITS = 11, STRIP = 4, VECTOR = 32 };

/* The weights of two neighbouring pixels. */
typedef struct { int16_t high[2], low[2]; } Pair;

/* Along one axis, pixel i of the result blends those from firsts[i] on, by `pairs` pairs of weights. */
typedef struct { size_t pairs, *firsts; Pair *weights; } Filter;

static double triangle(double x) { return x < 1 ? 1 - x : 0; }

static double cubic(double x) {
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* With -march=native a compiler could fuse multiplications with additions, which would round differently. */
__attribute__((target("no-fma"), noinline))
static int make_filter(Filter *filter, size_t given, size_t wanted, int bicubic) {
    double step = (double)given / wanted, stretch = step > 1 ? step : 1, shrink = 1 / stretch;
    double reach = bicubic ? 2 * stretch : stretch;
    size_t room = (size_t)reach + 2;
    filter->firsts = malloc(wanted * sizeof(size_t));
    filter->weights = calloc(wanted * room, sizeof(Pair));
    double *shares = malloc(2 * room * sizeof(double));
    int made = filter->firsts && filter->weights && shares;
    for (size_t i = 0; made && i < wanted; i++) {
        double centre = (i + 0.5) * step;
        size_t first = centre - reach + 0.5 > 0 ? (size_t)(centre - reach + 0.5) : 0;
        size_t pairs = ((size_t)(centre + reach + 0.5) - first + 1) / 2;
        filter->firsts[i] = first;
        if (pairs > filter->pairs) filter->pairs = pairs;
    }
    for (size_t i = 0; made && i < wanted; i++) {
        double centre = (i + 0.5) * step, total = 0;
        size_t first = filter->firsts[i], end = (size_t)(centre + reach + 0.5);
        size_t count = (end < given ? end : given) - first;
        for (size_t n = 0; n < count; n++) {
            double distance = fabs(((double)(first + n) - centre + 0.5) * shrink);
            total += shares[n] = bicubic ? cubic(distance) : triangle(distance);
        }
        for (size_t n = 0; n < count; n++) {
            double exact = shares[n] / total * (1 << PLACES);
            int32_t weight = (int32_t)(exact < 0 ? exact - 0.5 : exact + 0.5);
            Pair *pair = filter->weights + i * filter->pairs + n / 2;
            pair->high[n % 2] = (int16_t)(weight >> LOW_BITS);
            pair->low[n % 2] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
        }
    }
    free(shares);
    return made;
}

/* Eight sums in the making, of the products with the weights' high parts and with their low parts. */
typedef struct { __m256i high, low; } Sums;

AVX2 static inline Sums no_sums(void) {
    return (Sums){_mm256_setzero_si256(), _mm256_set1_epi32(1 << (PLACES - 1))}; /* the half that rounds */
}

/* `values` are eight pairs of 16-bit numbers. */
AVX2 static inline Sums add(Sums sums, __m256i values, const Pair *pair) {
    int32_t high, low;
    memcpy(&high, pair->high, 4);
    memcpy(&low, pair->low, 4);
    return (Sums){_mm256_add_epi32(sums.high, _mm256_madd_epi16(values, _mm256_set1_epi32(high))),
                  _mm256_add_epi32(sums.low, _mm256_madd_epi16(values, _mm256_set1_epi32(low)))};
}

AVX2 static inline __m256i whole(Sums sums) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums.high, LOW_BITS), sums.low), PLACES);
}

AVX2 static inline __m256i two_lines(const uint8_t *first, size_t stride) {
    return _mm256_loadu2_m128i((const __m128i *)(first + stride), (const __m128i *)first);
}

/* Resizes a strip's lines to `width`. Each half of a vector holds one line's pixels. */
AVX2 __attribute__((always_inline))
static inline void across_by(size_t pairs, const uint8_t *in, size_t in_stride, uint8_t *out, size_t out_stride,
                             size_t width, size_t channels, Filter filter) {
    /* These put each channel beside that of the next pixel, in 16 bits. An index below zero gives 0. */
    char next = (char)channels, no = -64;
    __m256i first_two = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, no, next, no, 1, no, next + 1, no, 2, no, next + 2, no, no, no, no, no));
    __m256i second_two = _mm256_add_epi8(first_two, _mm256_set1_epi8(2 * next));
    const Pair *pair = filter.weights;
    for (size_t x = 0; x < width; x++, out += channels, pair += pairs) {
        const uint8_t *at = in + filter.firsts[x] * channels;
        Sums upper = no_sums(), lower = no_sums();
        for (size_t n = 0; n < pairs; n += 2, at += 4 * channels) {
            __m256i above = two_lines(at, in_stride), below = two_lines(at + 2 * in_stride, in_stride);
            upper = add(upper, _mm256_shuffle_epi8(above, first_two), pair + n);
            lower = add(lower, _mm256_shuffle_epi8(below, first_two), pair + n);
            if (n + 1 == pairs) break;
            upper = add(upper, _mm256_shuffle_epi8(above, second_two), pair + n + 1);
            lower = add(lower, _mm256_shuffle_epi8(below, second_two), pair + n + 1);
        }
        __m256i words = _mm256_packs_epi32(whole(upper), whole(lower));
        __m256i bytes = _mm256_packus_epi16(words, words);
        uint64_t even = _mm256_extract_epi64(bytes, 0), odd = _mm256_extract_epi64(bytes, 2);
        uint32_t pixels[STRIP] = {even, odd, even >> 32, odd >> 32};
        for (int line = 0; line < STRIP; line++) memcpy(out + line * out_stride, pixels + line, 4);
    }
}

/* The shortest filters get loops of their own, which the compiler unrolls. */
AVX2 static void across(const uint8_t *in, size_t in_stride, uint8_t *out, size_t out_stride, size_t width,
                        size_t channels, Filter filter) {
    switch (filter.pairs) {
    case 2: across_by(2, in, in_stride, out, out_stride, width, channels, filter); break;
    case 3: across_by(3, in, in_stride, out, out_stride, width, channels, filter); break;
    default: across_by(filter.pairs, in, in_stride, out, out_stride, width, channels, filter);
    }
}

/* Blends `lines`, two for each pair of weights, into `size` bytes, which are at least a VECTOR. */
AVX2 static void down(const uint8_t **lines, const Pair *weights, size_t pairs, uint8_t *out, size_t size) {
    __m256i zero = _mm256_setzero_si256();
    for (size_t x = 0; x < size; x += VECTOR) {
        if (size - x < VECTOR) x = size - VECTOR;
        Sums a = no_sums(), b = a, c = a, d = a;
        for (size_t n = 0; n < pairs; n++) {
            __m256i upper = _mm256_loadu_si256((const __m256i *)(lines[2 * n] + x));
            __m256i lower = _mm256_loadu_si256((const __m256i *)(lines[2 * n + 1] + x));
            __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
            a = add(a, _mm256_unpacklo_epi8(left, zero), weights + n);
            b = add(b, _mm256_unpackhi_epi8(left, zero), weights + n);
            c = add(c, _mm256_unpacklo_epi8(right, zero), weights + n);
            d = add(d, _mm256_unpackhi_epi8(right, zero), weights + n);
        }
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(whole(a), whole(b)),
                                            _mm256_packs_epi32(whole(c), whole(d)));
        _mm256_storeu_si256((__m256i *)(out + x), bytes);
    }
}

static uint8_t *line_of(const Py_buffer *image, size_t y) {
    return (uint8_t *)image->buf + (Py_ssize_t)y * image->strides[0];
}

static size_t line_bytes(const Py_buffer *image) { return image->shape[1] * image->shape[2]; }

/* What one call works with. Weights beyond the image are zero, so what they multiply does not matter. */
typedef struct {
    const Py_buffer *in, *out;
    Filter wide, tall;
    uint8_t *strip, *ring; /* lines before and after they are resized across */
    size_t strip_stride, ring_stride, ring_lines;
    const uint8_t **lines; /* those that one line of the result blends */
} Work;

static uint8_t *in_ring(const Work *work, size_t y) {
    return work->ring + y % work->ring_lines * work->ring_stride;
}

static void strip_across(const Work *work, size_t y) {
    across(work->strip, work->strip_stride, in_ring(work, y), work->ring_stride, work->out->shape[1],
           work->out->shape[2], work->wide);
}

static void lines_down(const Work *work, size_t y, uint8_t *out, size_t size) {
    down(work->lines, work->tall.weights + y * work->tall.pairs, work->tall.pairs, out, size);
}

/* The ring holds little more than one line of the result blends, so it stays in the CPU's cache. */
static void across_then_down(const Work *work) {
    size_t height = work->in->shape[0], taps = 2 * work->tall.pairs;
    for (size_t y = 0, read = 0; y < (size_t)work->out->shape[0]; y++) {
        size_t first = work->tall.firsts[y];
        for (; read < first + taps && read < height; read += STRIP) {
            for (size_t n = 0; n < STRIP && read + n < height; n++)
                memcpy(work->strip + n * work->strip_stride, line_of(work->in, read + n), line_bytes(work->in));
            strip_across(work, read);
        }
        for (size_t n = 0; n < taps; n++) work->lines[n] = in_ring(work, first + n);
        lines_down(work, y, line_of(work->out, y), line_bytes(work->out));
    }
}

static void down_then_across(const Work *work) {
    size_t last = work->in->shape[0] - 1, height = work->out->shape[0];
    for (size_t top = 0; top < height; top += STRIP) {
        size_t bottom = top + STRIP < height ? top + STRIP : height;
        for (size_t y = top; y < bottom; y++) {
            for (size_t n = 0, from = work->tall.firsts[y]; n < 2 * work->tall.pairs; n++, from++)
                work->lines[n] = line_of(work->in, from < last ? from : last);
            lines_down(work, y, work->strip + (y - top) * work->strip_stride, line_bytes(work->in));
        }
        strip_across(work, top);
        for (size_t y = top; y < bottom; y++)
            memcpy(line_of(work->out, y), in_ring(work, y), line_bytes(work->out));
    }
}

static int prepare(Work *work, int bicubic) {
    const Py_buffer *in = work->in, *out = work->out;
    if (!make_filter(&work->wide, in->shape[1], out->shape[1], bicubic)) return 0;
    if (!make_filter(&work->tall, in->shape[0], out->shape[0], bicubic)) return 0;
    size_t taps = 2 * work->tall.pairs;
    work->strip_stride = line_bytes(in) + 2 * work->wide.pairs * in->shape[2] + VECTOR;
    work->ring_stride = line_bytes(out) + VECTOR;
    work->ring_lines = (taps / STRIP + 2) * STRIP;
    work->strip = calloc(STRIP, work->strip_stride);
    work->ring = calloc(work->ring_lines, work->ring_stride);
    work->lines = malloc(taps * sizeof *work->lines);
    return work->strip && work->ring && work->lines;
}

/* Whether it is bytes in HWC layout, gray or in three colours, with lines that fill a VECTOR and have no gaps. */
static int is_plain(const Py_buffer *image) {
    if (image->ndim != 3 || image->itemsize != 1 || !image->len || line_bytes(image) < VECTOR) return 0;
    Py_ssize_t channels = image->shape[2];
    return image->strides[1] == channels && (channels == 1 || (channels == 3 && image->strides[2] == 1));
}

static int attempt(const Py_buffer *in, const Py_buffer *out, int bicubic, int down_first) {
    if (!__builtin_cpu_supports("avx2") || !is_plain(in) || !is_plain(out) || in->shape[2] != out->shape[2])
        return 0;
    Work work = {.in = in, .out = out};
    int done = prepare(&work, bicubic);
    if (done) (down_first ? down_then_across : across_then_down)(&work);
    free(work.wide.firsts), free(work.wide.weights), free(work.tall.firsts), free(work.tall.weights);
    free(work.strip), free(work.ring), free(work.lines);
    return done;
}
#else
static int attempt(const Py_buffer *in, const Py_buffer *out, int bicubic, int down_first) { return 0; }
#endif

static PyObject *resize(PyObject *self, PyObject *args) {
    PyObject *pixels, *result;
    Py_buffer in, out;
    int bicubic, down_first, done;
    if (!PyArg_ParseTuple(args, "OOpp", &pixels, &result, &bicubic, &down_first)) return NULL;
    if (PyObject_GetBuffer(pixels, &in, PyBUF_STRIDED_RO)) return NULL;
    if (PyObject_GetBuffer(result, &out, PyBUF_STRIDED)) {
        PyBuffer_Release(&in);
        return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    done = attempt(&in, &out, bicubic, down_first);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

static PyMethodDef methods[] = {
    {"resize", resize, METH_VARARGS,
     "resize(pixels, out, bicubic, down_first): whether it filled `out`, as it may decline."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_resample", .m_methods = methods};

PyMODINIT_FUNC PyInit__resample(void) { return PyModule_Create(&module); }

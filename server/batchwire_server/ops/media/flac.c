/* Decodes any stretch of an ordinary FLAC file (RFC 9639) to floats, without the GIL.
 *
 * The format is lossless, so the samples equal libsndfile's, and replicas with and without this module agree.
 * It reports no errors. It declines whatever is unusual or fails a checksum, and libsndfile then decides. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { MOST_ORDER = 32, MOST_FRAME_BYTES = 1 << 21, PEEKED = 57 };
enum { LEFT_SIDE = 8, SIDE_RIGHT = 9, MID_SIDE = 10 };

/* Past their end, the bytes read as zeros. `at` counts bits. */
typedef struct { const uint8_t *bytes; uint64_t size, at; } Bits;

typedef struct {
    const uint8_t *bytes;
    uint64_t size, frames_at, length;
    uint32_t block, rate, channels, depth;
} Stream;

/* A frame begins at byte `at`, and has `count` samples from number `first` on. */
typedef struct { uint64_t at, body_at, first; uint32_t count, stereo; } Frame;

static uint16_t crc_table[8][256];

static void make_crc_table(void) {
    for (int byte = 0; byte < 256; byte++) {
        uint16_t crc = byte << 8;
        for (int later = 0; later < 8; later++) {
            for (int bit = 0; bit < 8; bit++) crc = crc << 1 ^ (crc >> 15 ? 0x8005 : 0);
            crc_table[later][byte] = crc;
        }
    }
}

/* Zero for bytes that end with their own checksum. */
static uint16_t crc16(const uint8_t *bytes, uint64_t size) {
    uint16_t crc = 0;
    for (; size >= 8; bytes += 8, size -= 8) {
        crc = crc_table[7][bytes[0] ^ crc >> 8] ^ crc_table[6][bytes[1] ^ (crc & 255)];
        for (int n = 2; n < 8; n++) crc ^= crc_table[7 - n][bytes[n]];
    }
    while (size--) crc = crc << 8 ^ crc_table[0][*bytes++ ^ crc >> 8];
    return crc;
}

static uint8_t crc8(const uint8_t *bytes, uint64_t size) {
    uint8_t crc = 0;
    while (size--) {
        crc ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) crc = crc << 1 ^ (crc >> 7 ? 7 : 0);
    }
    return crc;
}

/* The next bits, from the highest down. At least PEEKED of them are real, and the rest are zeros. */
INLINE uint64_t peek(const Bits *in) {
    uint64_t word = 0, byte = in->at >> 3;
    if (__builtin_expect(byte + 8 <= in->size, 1)) {
        memcpy(&word, in->bytes + byte, 8);
        if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) word = __builtin_bswap64(word);
    } else {
        for (int n = 0; byte + n < in->size; n++) word |= (uint64_t)in->bytes[byte + n] << (56 - 8 * n);
    }
    return word << (in->at & 7);
}

INLINE uint64_t take(Bits *in, uint32_t count) {
    uint64_t value = peek(in) >> 1 >> (63 - count);
    in->at += count;
    return value;
}

INLINE int32_t take_signed(Bits *in, uint32_t count) {
    int32_t value = count ? (int64_t)peek(in) >> (64 - count) : 0;
    in->at += count;
    return value;
}

INLINE int overran(const Bits *in) { return in->at > 8 * in->size; }

/* The number of zeros before a one. */
INLINE uint32_t take_unary(Bits *in) {
    uint64_t start = in->at, word;
    while (!(word = peek(in)) && !overran(in)) in->at += PEEKED;
    in->at += __builtin_clzll(word | 1) + 1;
    return in->at - start - 1;
}

static int read_stream(const Py_buffer *data, Stream *stream) {
    Bits in = {data->buf, data->len, 64};
    *stream = (Stream){.bytes = in.bytes, .size = in.size, .frames_at = 4};
    if (in.size < 42 || memcmp(in.bytes, "fLaC", 4) || in.bytes[4] & 127) return 0;
    in.at += 16;
    stream->block = take(&in, 16);
    in.at += 48;
    stream->rate = take(&in, 20);
    stream->channels = take(&in, 3) + 1;
    stream->depth = take(&in, 5) + 1;
    stream->length = take(&in, 36);
    for (int last = 0; !last && stream->frames_at < in.size;) {
        in.at = 8 * stream->frames_at;
        last = take(&in, 8) >> 7;
        stream->frames_at += 4 + take(&in, 24);
    }
    return stream->frames_at < in.size && stream->block && stream->depth % 8 == 0 && stream->depth <= 24;
}

/* Whether a frame of this stream begins at that byte. */
static int read_header(const Stream *stream, uint64_t at, Frame *frame) {
    static const uint32_t depths[] = {0, 8, 12, 0xFF, 16, 20, 24, 32};
    Bits in = {stream->bytes, stream->size, 8 * at};
    if (take(&in, 15) != 0x7FFC) return 0;
    uint32_t by_sample = take(&in, 1), size = take(&in, 4), rate = take(&in, 4), layout = take(&in, 4);
    uint32_t depth = depths[take(&in, 3)];
    if (take(&in, 1) || !size || rate == 15 || layout > MID_SIDE || (depth && depth != stream->depth)) return 0;
    if ((layout < LEFT_SIDE ? layout + 1 : 2) != stream->channels) return 0;
    uint32_t ones = __builtin_clzll(~peek(&in) | 1);  /* The number is spelt as UTF-8 spells a character. */
    if (ones == 1 || ones > 7) return 0;
    uint64_t number = take(&in, 8) & 0x7F >> ones;
    for (uint32_t n = 1; n < ones; n++) number = number << 6 | (take(&in, 8) & 63);
    if (size == 6 || size == 7) frame->count = take(&in, 8 * (size - 5)) + 1;
    else frame->count = size == 1 ? 192 : size < 6 ? 144 << size : 1 << size;
    in.at += 8 + (rate == 12 ? 8 : rate > 12 ? 16 : 0);
    frame->at = at, frame->body_at = in.at / 8, frame->stereo = layout;
    frame->first = by_sample ? number : number * stream->block;
    return !overran(&in) && frame->count <= stream->block && !crc8(in.bytes + at, frame->body_at - at);
}

/* Whether the file ends with a whole frame, which ends with the last sample. */
static int is_whole(const Stream *stream) {
    Frame frame;
    for (uint64_t at = stream->size - 1; at >= stream->frames_at && at + MOST_FRAME_BYTES > stream->size; at--)
        if (stream->bytes[at] == 0xFF && read_header(stream, at, &frame))
            return frame.first + frame.count == stream->length && !crc16(stream->bytes + at, stream->size - at);
    return 0;
}

/* The byte at which the frame with this sample begins, found by bisection. */
static uint64_t find_frame(const Stream *stream, uint64_t sample) {
    uint64_t low = stream->frames_at, high = stream->size;
    while (sample && high - low > 1) {
        uint64_t middle = low + (high - low) / 2;
        const uint8_t *at = stream->bytes + middle, *stop = stream->bytes + high;
        Frame frame;
        while ((at = memchr(at, 0xFF, stop - at)) && !read_header(stream, at - stream->bytes, &frame)) at++;
        if (at && frame.first <= sample) low = frame.at;
        else high = middle;
    }
    return low;
}

static int read_residuals(Bits *given, int32_t *samples, uint32_t order, uint32_t count) {
    Bits in = *given;  /* a copy, which can stay in registers */
    uint32_t method = take(&in, 2), parts = 1 << take(&in, 4), part = count / parts, n = order;
    if (method > 1 || count % parts || part < order) return 0;
    for (uint32_t stop = part; stop <= count && !overran(&in); stop += part) {
        uint32_t low_bits = take(&in, 4 + method);
        if (low_bits == (16u << method) - 1) {
            for (uint32_t width = take(&in, 5); n < stop; n++) samples[n] = take_signed(&in, width);
        }
        for (; n < stop; n++) {
            uint64_t word = peek(&in);
            uint32_t high = __builtin_clzll(word | 1), used = high + 1 + low_bits, folded;
            if (__builtin_expect(used <= PEEKED, 1)) {
                folded = ((high - 1) << low_bits) + (uint32_t)(word >> (64 - used));
                in.at += used;
            } else {
                folded = take_unary(&in) << low_bits;
                folded |= take(&in, low_bits);
            }
            samples[n] = folded >> 1 ^ -(folded & 1);
        }
    }
    *given = in;
    return !overran(&in);
}

INLINE void predict(int32_t *restrict samples, uint32_t count, const int64_t *weights, int order, int shift) {
    for (int64_t n = order; n < count; n++) {
        int64_t sum = 0;
#pragma GCC unroll 12
        for (int back = order; back; back--) sum += weights[back - 1] * samples[n - back];
        samples[n] += (uint32_t)(sum >> shift);
    }
}

static int read_channel(Bits *in, int32_t *samples, uint32_t count, uint32_t depth) {
    static const int64_t fixed[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
    uint32_t kind = take(in, 7), wasted = take(in, 1) ? take_unary(in) + 1 : 0;
    int is_fixed = kind >= 8 && kind <= 12, shift = 0;
    if (wasted >= depth || kind >= 64 || (kind > 1 && kind < 32 && !is_fixed)) return 0;
    uint32_t order = kind == 0 ? 1 : kind == 1 ? count : is_fixed ? kind - 8 : kind - 31;
    if (order > count) return 0;
    for (uint32_t n = 0; n < order; n++) samples[n] = take_signed(in, depth - wasted);
    for (uint32_t n = 1; kind == 0 && n < count; n++) samples[n] = samples[0];
    if (kind > 1) {
        int64_t weights[MOST_ORDER];
        if (is_fixed) {
            memcpy(weights, fixed[order], sizeof fixed[0]);
        } else {
            uint32_t precision = take(in, 4) + 1;
            if ((shift = take_signed(in, 5)) < 0 || precision == 16) return 0;
            for (uint32_t n = 0; n < order; n++) weights[n] = take_signed(in, precision);
        }
        if (!read_residuals(in, samples, order, count)) return 0;
        switch (order) {  /* With a constant order, the inner loop is unrolled. */
#define CASE(order) case order: predict(samples, count, weights, order, shift); break;
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
            default: predict(samples, count, weights, order, shift);
        }
    }
    for (uint32_t n = 0; wasted && n < count; n++) samples[n] = (uint32_t)samples[n] << wasted;
    return 1;
}

/* Fills `samples`, one channel after another. Gives the byte after the frame, or 0. */
static uint64_t read_frame(const Stream *stream, const Frame *frame, int32_t *samples) {
    Bits in = {stream->bytes, stream->size, 8 * frame->body_at};
    uint32_t count = frame->count, stereo = frame->stereo;
    for (uint32_t channel = 0; channel < stream->channels; channel++) {
        int is_side = stereo >= LEFT_SIDE && channel == (stereo != SIDE_RIGHT);
        if (!read_channel(&in, samples + channel * count, count, stream->depth + is_side)) return 0;
    }
    uint64_t end = (in.at + 7) / 8 + 2;
    if (end > in.size || crc16(in.bytes + frame->at, end - frame->at)) return 0;
    uint32_t *left = (uint32_t *)samples, *right = left + count;
    for (uint32_t n = 0; stereo >= LEFT_SIDE && n < count; n++) {
        if (stereo == SIDE_RIGHT) left[n] += right[n];
        if (stereo == MID_SIDE) left[n] += ((int32_t)right[n] >> 1) + (right[n] & 1);
        if (stereo != SIDE_RIGHT) right[n] = left[n] - right[n];
    }
    return end;
}

static int read_samples(const Stream *stream, uint64_t start, uint64_t stop, float *out) {
    size_t channels = stream->channels;
    int32_t *samples = malloc(sizeof(int32_t) * channels * stream->block);
    float scale = 1.0f / (1 << (stream->depth - 1));
    uint64_t at = find_frame(stream, start), next = start;
    Frame frame;
    while (samples && next < stop && read_header(stream, at, &frame)) {
        uint64_t end = frame.first + frame.count;
        if (frame.first > next || end <= next || (next > start && frame.first < next)) break;
        if (!(at = read_frame(stream, &frame, samples))) break;
        size_t count = (end < stop ? end : stop) - next;
        for (size_t channel = 0; channel < channels; channel++) {
            const int32_t *own = samples + channel * frame.count + (next - frame.first);
            for (size_t n = 0; n < count; n++) out[n * channels + channel] = own[n] * scale;
        }
        out += count * channels, next += count;
    }
    free(samples);
    return next == stop;
}

static PyObject *describe(PyObject *self, PyObject *args) {
    Py_buffer data;
    Stream stream;
    Frame first;
    if (!PyArg_ParseTuple(args, "y*", &data)) return NULL;
    int usual = read_stream(&data, &stream) && read_header(&stream, stream.frames_at, &first) && !first.first;
    usual = usual && is_whole(&stream);
    PyBuffer_Release(&data);
    if (!usual) return Py_BuildValue("");
    return Py_BuildValue("IIK", stream.rate, stream.channels, (unsigned long long)stream.length);
}

static PyObject *decode(PyObject *self, PyObject *args) {
    Py_buffer data, out;
    unsigned long long start;
    Stream stream;
    int done;
    if (!PyArg_ParseTuple(args, "y*Kw*", &data, &start, &out)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = read_stream(&data, &stream) && start <= stream.length;
    done = done && read_samples(&stream, start, start + out.len / sizeof(float) / stream.channels, out.buf);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return PyBool_FromLong(done);
}

static PyMethodDef methods[] = {
    {"describe", describe, METH_VARARGS,
     "describe(data): the rate, channels and length of a whole file, or None."},
    {"decode", decode, METH_VARARGS,
     "decode(data, start, out): whether it filled `out`, float32 (length, channels), as it may decline."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_flac", .m_methods = methods};

PyMODINIT_FUNC PyInit__flac(void) {
    make_crc_table();
    return PyModule_Create(&module);
}

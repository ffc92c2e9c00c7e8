/* Copies rows out of mapped files, and survives a file that is cut short under its map.
 * maps.py says what each function does. There is no version in Python, which could not survive that. */
#define _GNU_SOURCE
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { TILE = 32, LINE = 64, PREFETCH_BYTES = 512 };
enum { ABREAST = 4, STEP = 2 * LINE, STREAMED_ROW_BYTES = 1024, STREAMED_BYTES = 1 << 20 };
enum { COPIED, UNMAPPED, CHANGED, OUTSIDE };
enum { XFS = 0x58465342 };

typedef struct { int64_t address, size, mtime_ns, inode, path, file_system; } Map;
typedef struct { int64_t start, stop, file, offset, stride; } Section;

#define COUNT(buffer, type) ((buffer).len / (Py_ssize_t)sizeof(type))

/* ---- The guard ---- */

typedef struct { sigjmp_buf escape; const Map *maps; Py_ssize_t count; } Guard;

static _Thread_local Guard *volatile guard; /* set while this thread copies */
static _Thread_local volatile int passing;
static _Thread_local void *volatile passed_address;
static struct sigaction previous;

static int is_ours(const Guard *active, const siginfo_t *info) {
    /* A handler that was put over ours in mid-copy, as faulthandler's may be, raises the signal again. */
    if (info->si_code <= 0) return info->si_code == SI_TKILL && info->si_pid == getpid();
    for (Py_ssize_t i = 0; i < active->count; i++) {
        const Map *map = active->maps + i;
        if (map->address && (uintptr_t)info->si_addr - (uintptr_t)map->address < (uint64_t)map->size) return 1;
    }
    return 0;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    Guard *active = guard;
    if (active && is_ours(active, info)) siglongjmp(active->escape, 1);

    int fault = info->si_code > 0;
    if (previous.sa_handler == SIG_IGN && !fault) return;
    /* The earlier handler may hand the signal back to us, or return without curing the fault. */
    int in_vain = passing || (fault && info->si_addr == passed_address);
    if (in_vain || previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    passing = 1, passed_address = fault ? info->si_addr : NULL;
    if (previous.sa_flags & SA_SIGINFO) previous.sa_sigaction(number, info, context);
    else previous.sa_handler(number);
    passing = 0;
}

/* Before every copy, with the GIL held, since any library may have put its own handler in place of ours. */
static int take_signal(void) {
    struct sigaction now, ours = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    if (sigaction(SIGBUS, NULL, &now)) return -1;
    if (now.sa_sigaction == on_bus_error && now.sa_flags & SA_SIGINFO) return 0;
    if (now.sa_sigaction != on_bus_error) previous = now;
    return sigaction(SIGBUS, &ours, NULL);
}

/* ---- Pinned versions ---- */

static int matches(const struct stat *now, const Map *map) {
    int64_t mtime_ns = now->st_mtim.tv_sec * INT64_C(1000000000) + now->st_mtim.tv_nsec;
    int64_t inode = (int64_t)(((uint64_t)now->st_ino ^ (uint64_t)now->st_dev << 32) & INT64_MAX);
    return now->st_size == map->size && mtime_ns == map->mtime_ns && inode == map->inode;
}

static int open_file(const Map *map) {
    return open((const char *)(intptr_t)map->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

/* The bytes past a new end in the file's last page read as zeros, with no signal. Only this can tell. */
static int unchanged(const Map *map) {
    struct stat now;
    if (map->file_system != XFS) return !stat((const char *)(intptr_t)map->path, &now) && matches(&now, map);
    /* XFS writes those zeros before it changes the size. A read waits until it has done both. */
    char byte;
    int fd = open_file(map);
    if (fd < 0) return 0;
    int same = pread(fd, &byte, 1, 0) == 1 && !fstat(fd, &now) && matches(&now, map);
    close(fd);
    return same;
}

/* Over a network a fault may hang, and a map may show another machine's writes before `stat` does. */
static int is_local(uint32_t file_system) {
    switch (file_system) {
    case 0xEF53: /* ext2, ext3 and ext4 */
    case XFS:
    case 0x9123683E: /* btrfs */
    case 0xF2F52010: /* f2fs */
    case 0x2FC12FC1: /* ZFS */
    case 0x01021994: /* tmpfs */
    case 0x794C7630: /* overlayfs */
    case 0x73717368: /* squashfs */
    case 0xE0F5E1E2: /* EROFS */
        return 1;
    }
    return 0;
}

static PyObject *map_file(PyObject *self, PyObject *args) {
    const char *path;
    long long size, mtime_ns, inode;
    if (!PyArg_ParseTuple(args, "yLLL", &path, &size, &mtime_ns, &inode)) return NULL;
    Map map = {0, size, mtime_ns, inode, (intptr_t)path, 0};

    Py_BEGIN_ALLOW_THREADS
    struct stat now;
    struct statfs where;
    int fd = open_file(&map);
    if (fd >= 0 && !fstat(fd, &now) && matches(&now, &map) && !fstatfs(fd, &where) && is_local(where.f_type)) {
        void *address = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, fd, 0);
        if (address != MAP_FAILED) map.address = (intptr_t)address, map.file_system = (uint32_t)where.f_type;
    }
    if (fd >= 0) close(fd);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("LLL", (long long)map.address, (long long)map.path, (long long)map.file_system);
}

static PyObject *unmap_all(PyObject *self, PyObject *args) {
    Py_buffer maps;
    if (!PyArg_ParseTuple(args, "w*", &maps)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Map *map = maps.buf; map < (Map *)maps.buf + COUNT(maps, Map); map++)
        if (map->address) munmap((void *)(intptr_t)map->address, (size_t)map->size), map->address = 0;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&maps);
    Py_RETURN_NONE;
}

/* ---- Copying ---- */

#ifdef __x86_64__
/* These stores pass by the CPU's caches, and so need not first fetch what they overwrite. */
__attribute__((target("avx2"))) static inline void stream_line(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from), high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

/* Copies a few rows side by side, since one alone keeps too few fetches from memory under way. */
__attribute__((target("avx2"))) static void stream(char *out, const char **rows, int count, int64_t width) {
    char *to[ABREAST];
    const char *from[ABREAST];
    int64_t body = (width - LINE + 1) / STEP * STEP; /* what every row has from its first whole line on */
    for (int i = 0; i < count; i++) {
        int64_t head = -(intptr_t)(out + i * width) & (LINE - 1);
        memcpy(out + i * width, rows[i], head);
        to[i] = out + i * width + head, from[i] = rows[i] + head;
    }
    for (int64_t at = 0; at < body; at += STEP)
        for (int i = 0; i < count; i++)
            for (int line = 0; line < STEP; line += LINE) stream_line(to[i] + at + line, from[i] + at + line);
    for (int i = 0; i < count; i++) {
        int64_t at = body, left = rows[i] + width - from[i];
        for (; at + LINE <= left; at += LINE) stream_line(to[i] + at, from[i] + at);
        memcpy(to[i] + at, from[i] + at, left - at);
    }
}
#define CAN_STREAM __builtin_cpu_supports("avx2")
#define END_STREAM _mm_sfence
#else
#define stream(...) abort()
#define CAN_STREAM 0
#define END_STREAM()
#endif

typedef struct {
    const Map *maps;
    const Section *sections;
    const int64_t *rows;
    Py_ssize_t map_count, section_count, row_count, width;
    char *out, *used; /* a flag for each map */
} Copy;

/* Finds where some rows lie, and has their first bytes fetched. */
static int find_rows(const Copy *copy, Py_ssize_t at, int count, const char **from) {
    int64_t fetched = copy->width < PREFETCH_BYTES ? copy->width : PREFETCH_BYTES;
    for (int i = 0; i < count; i++) {
        int64_t row = copy->rows[at + i];
        const Section *section = copy->sections;
        for (Py_ssize_t left = copy->section_count, half; (half = left / 2); left -= half)
            section += section[half].start <= row ? half : 0;
        if (row < section->start || row >= section->stop) return OUTSIDE;
        if ((uint64_t)section->file >= (uint64_t)copy->map_count) return OUTSIDE;
        const Map *map = copy->maps + section->file;
        int64_t address = __atomic_load_n(&map->address, __ATOMIC_ACQUIRE);
        if (!address) return UNMAPPED;
        int64_t offset = section->offset + (row - section->start) * section->stride;
        if (offset < 0 || offset > map->size - copy->width) return CHANGED;
        copy->used[section->file] = 1;
        from[i] = (const char *)(intptr_t)address + offset;
        for (int64_t byte = 0; byte < fetched; byte += LINE) __builtin_prefetch(from[i] + byte);
        __builtin_prefetch(from[i] + fetched - 1);
    }
    return COPIED;
}

static __attribute__((noinline)) int copy_all(const Copy *copy) {
    Py_ssize_t width = copy->width, total = copy->row_count;
    int streamed = width >= STREAMED_ROW_BYTES && width * total >= STREAMED_BYTES && CAN_STREAM;
    const char *tiles[2][TILE];
    int count = 0;
    for (Py_ssize_t at = -TILE; at < total; at += TILE) {
        const char **from = tiles[at / TILE & 1], **next = tiles[~(at / TILE) & 1];
        int coming = total - at - TILE < TILE ? (int)(total - at - TILE) : TILE;
        int outcome = find_rows(copy, at + TILE, coming, next);
        if (outcome != COPIED) return outcome;
#define EACH(bytes) for (int i = 0; i < count; i++) memcpy(copy->out + (at + i) * (bytes), from[i], bytes)
        if (streamed)
            for (int i = 0; i < count; i += ABREAST)
                stream(copy->out + (at + i) * width, from + i, count - i < ABREAST ? count - i : ABREAST, width);
        else if (width == 4) EACH(4); /* A constant width lets the compiler turn memcpy into one move. */
        else if (width == 8) EACH(8);
        else EACH(width);
        count = coming;
    }
    return COPIED;
}

static int copy_guarded(const Copy *copy) {
    Guard own = {.maps = copy->maps, .count = copy->map_count};
    sigset_t bus;
    sigemptyset(&bus);
    sigaddset(&bus, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &bus, NULL); /* A mask is inherited, and a fault that is blocked kills. */
    volatile int outcome = CHANGED;
    if (!sigsetjmp(own.escape, 1)) {
        guard = &own;
        outcome = copy_all(copy);
    }
    guard = NULL;
    END_STREAM();
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* The rows are read before their files are looked at. */
    for (Py_ssize_t i = 0; i < copy->map_count && outcome == COPIED; i++)
        if (copy->used[i] && !unchanged(copy->maps + i)) outcome = CHANGED;
    return outcome;
}

static PyObject *copy_rows(PyObject *self, PyObject *args) {
    Py_buffer maps, sections, rows, out;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &maps, &sections, &rows, &out)) return NULL;
    Copy copy = {maps.buf, sections.buf, rows.buf, COUNT(maps, Map), COUNT(sections, Section), COUNT(rows, int64_t)};
    copy.width = copy.row_count ? out.len / copy.row_count : 0;
    copy.out = out.buf;
    if (!copy.width || copy.width * copy.row_count != out.len || !copy.section_count)
        PyErr_SetString(PyExc_ValueError, "The rows do not fill their buffer.");
    else if (!(copy.used = calloc(copy.map_count + 1, 1))) PyErr_NoMemory();
    else if (take_signal()) PyErr_SetFromErrno(PyExc_OSError);
    else {
        int outcome;
        Py_BEGIN_ALLOW_THREADS
        outcome = copy_guarded(&copy);
        Py_END_ALLOW_THREADS
        if (outcome == OUTSIDE) PyErr_SetString(PyExc_IndexError, "A row number lies outside the dataset.");
        else result = PyLong_FromLong(outcome);
    }
    free(copy.used);
    PyBuffer_Release(&maps);
    PyBuffer_Release(&sections);
    PyBuffer_Release(&rows);
    PyBuffer_Release(&out);
    return result;
}

static PyMethodDef methods[] = {
    {"map_file", map_file, METH_VARARGS, NULL},
    {"unmap_all", unmap_all, METH_VARARGS, NULL},
    {"copy_rows", copy_rows, METH_VARARGS, NULL},
    {NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_mapped", NULL, 0, methods};

PyMODINIT_FUNC PyInit__mapped(void) { return PyModule_Create(&module); }

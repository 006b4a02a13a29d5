// A test double of libcuda.so.1, so that the CUDA driver's code runs where there is no GPU. It says nothing of speed.
//
// Each stream is a thread that delays its work. The host cannot touch device addresses, and none is used twice. A launch
// runs the function of kernels.c that has the entry's name. Whatever a real driver might let pass by luck is a misuse: it
// is printed and refused.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { INVALID = 1, NO_MEMORY = 2, NOT_INITIALIZED = 3, BAD_DEVICE = 101, BAD_IMAGE = 200, BAD_CONTEXT = 201,
       BAD_PTX = 218, BAD_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, BAD_ADDRESS = 700, UNSUPPORTED = 801 };
enum { STREAM = 0x5701, EVENT, MODULE, FUNCTION, GRAPH, NODE, EXECUTABLE };  // the first word of a live handle
enum { COPY, LAUNCH, RECORD, WAIT, REPLAY };
enum { MAX_ARGUMENTS = 32, MAX_STREAMS = 256, MAX_NODES = 1024, MAX_DELAY_US = 200, DEVICES = 2 };
#define SPAN (1ull << 40)  // of device addresses; the bytes behind an address lie this far above it
#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

typedef uint64_t u64;
typedef void Kernel(u64 *arguments, int64_t index, int64_t count);
typedef struct { u64 start, size; int pinned; } Block;
typedef struct { int tag; char *text; } Module;
typedef struct { int tag; Module *module; Kernel *code; int count, sizes[MAX_ARGUMENTS], shared; } Function;
typedef struct { int references, reached; u64 time; } Mark;  // one recording of an event
typedef struct { int tag, timed; void *context; Mark *mark; } Event;
typedef struct Work {
    int kind; struct Work *next;
    u64 to, from, size; void *staged; int sides;
    Function *function; u64 arguments[MAX_ARGUMENTS];
    Mark *mark; struct Graph *graph;
} Work;
typedef struct { int tag, index, count, *after; struct Graph *graph; } Node;
typedef struct Graph { int tag, count; struct Graph *source; Node **nodes; Work *work; } Graph;
typedef struct { int tag; void *context; Work *first, *last; u64 queued, finished; Graph *capture; } Stream;
typedef struct { Function *function; unsigned grid[3], block[3], shared; void **arguments, **extra; } KernelNode;

int64_t launches, graph_launches;  // for tests to read

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int process, fault, stream_count;
static int64_t capacity = 1 << 30, device_bytes, pinned_bytes;
static u64 base, next_address;
static void *blocks;
static Stream *streams[MAX_STREAMS], *legacy;
static char contexts[DEVICES];
static __thread void *stack[16];
static __thread int depth, capture_mode;

static int misuse(const char *where, const char *what, int status) {
    fprintf(stderr, "libcuda double: %s: %s\n", where, what);
    return status;
}
static void unlock(int *held) { if (*held) pthread_mutex_unlock(&lock); }
#define REQUIRE(condition, status) if (!(condition)) return misuse(__func__, "needs " #condition, status)
#define LIVE(handle, kind) REQUIRE(handle && handle->tag == kind, BAD_HANDLE)
#define STARTED REQUIRE(process == getpid(), NOT_INITIALIZED); \
    int held __attribute__((cleanup(unlock))) = !pthread_mutex_lock(&lock)
#define CONTEXT (depth ? stack[depth - 1] : NULL)
#define HEALTHY STARTED; if (fault) return fault
#define CURRENT HEALTHY; REQUIRE(depth, BAD_CONTEXT)
#define ON(stream) CURRENT; if ((u64)stream < 3) stream = legacy; LIVE(stream, STREAM); \
    REQUIRE(stream == legacy || stream->context == CONTEXT, BAD_CONTEXT)
#define OUTSIDE_CAPTURE(stream) ON(stream); REQUIRE(!stream->capture, UNSUPPORTED)
#define UNTIL(condition) while (!(condition)) pthread_cond_wait(&changed, &lock)

static u64 now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec * 1000000000ull + t.tv_nsec; }

// Memory

static int by_address(const void *left, const void *right) {
    const Block *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}
static Block *block_at(u64 address, u64 size) {
    Block **found = tfind(&(Block){address, 1}, &blocks, by_address);
    return found && address + size <= (*found)->start + (*found)->size ? *found : NULL;
}
static int pageable(u64 address) { return address - base >= SPAN; }
static int on_host(u64 address) { return pageable(address) || block_at(address, 1)->pinned; }
static void *bytes(u64 address, u64 size) {
    Block *block = block_at(address, size);
    if (block) return (void *)(address + (block->pinned ? 0 : SPAN));
    if (address) misuse("queued work", "uses memory that is freed, pageable or out of bounds", 0);
    fault = BAD_ADDRESS;
    return NULL;
}
static void *reach(void *address, u64 size) {  // a kernel's access; one that faults lands on a spare word
    static u64 spare = 1;
    pthread_mutex_lock(&lock);
    void *found = bytes((u64)address, size);
    pthread_mutex_unlock(&lock);
    return found ? found : &spare;
}
#define AT(pointer) (*(typeof(pointer))reach((void *)(pointer), sizeof *(pointer)))
#include "kernels.c"

static u64 pages(u64 size) { return (size + 4095) & ~4095ull; }
static int allocate(u64 *out, u64 size, int pinned) {
    int64_t *used = pinned ? &pinned_bytes : &device_bytes;
    if (size > (u64)(capacity - *used)) return NO_MEMORY;
    void *data = (void *)(next_address + (pinned ? 0 : SPAN));
    if (mprotect(data, pages(size), PROT_READ | PROT_WRITE)) return NO_MEMORY;
    memset(data, 0xA5, size < 65536 ? size : 65536);
    tsearch(NEW(Block, *out = next_address, size, pinned), &blocks, by_address);
    next_address += pages(size), *used += size;
    return 0;
}
static int drain(void) {
    for (int i = 0; i < stream_count; i++) { u64 queued = streams[i]->queued; UNTIL(streams[i]->finished >= queued); }
    return fault;
}
// The real calls may or may not wait for the device. This takes the worse of each: it frees at once, and then waits.
static int release(u64 address, int pinned) {
    Block *block = block_at(address, 1);
    REQUIRE(block && block->start == address && block->pinned == pinned, INVALID);
    tdelete(block, &blocks, by_address);
    *(pinned ? &pinned_bytes : &device_bytes) -= block->size;
    drain();
    mmap((void *)(address + (pinned ? 0 : SPAN)), pages(block->size), 0, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0);
    free(block);
    return fault;
}
int cuMemAlloc(u64 *out, size_t size) { CURRENT; REQUIRE(size, INVALID); return allocate(out, size, 0); }
int cuMemHostAlloc(u64 *out, size_t size, unsigned flags) { CURRENT; REQUIRE(size, INVALID); return allocate(out, size, 1); }
int cuMemFree(u64 address) { CURRENT; return release(address, 0); }
int cuMemFreeHost(u64 address) { CURRENT; return release(address, 1); }
int cuMemHostGetDevicePointer(u64 *out, u64 host, unsigned flags) {
    CURRENT; REQUIRE(block_at(host, 1) && block_at(host, 1)->pinned, INVALID);
    return *out = host, 0;
}

// Streams and events

static void drop(Mark *mark) { if (mark && !--mark->references) free(mark); }
static void perform(Work *work) {
    if (work->kind == WAIT) UNTIL(work->mark->reached);
    if (work->kind == RECORD) work->mark->reached = 1, work->mark->time = now();
    if (fault || work->kind == WAIT || work->kind == RECORD) return;
    if (work->kind == REPLAY) {  // in a random order that the edges allow
        char done[MAX_NODES] = {0};
        for (int left = work->graph->count; left;) {
            int i = rand() % work->graph->count;
            Node *node = work->graph->nodes[i];
            int ready = !done[i];
            for (int k = 0; k < node->count; k++) ready &= done[node->after[k]];
            if (ready) perform((Work *)work->staged + i), done[i] = 1, left--;
        }
    } else if (work->kind == COPY) {
        void *from = work->staged ? work->staged : bytes(work->from, work->size);
        void *to = pageable(work->to) ? (void *)work->to : bytes(work->to, work->size);
        pthread_mutex_unlock(&lock);
        if (from && to) memcpy(to, from, work->size);
        pthread_mutex_lock(&lock);
    } else {
        if (work->function->module->tag != MODULE) fault = misuse("a launch", "outlived its module", BAD_ADDRESS);
        pthread_mutex_unlock(&lock);
        for (u64 i = 0; i < work->size && !fault; i++) work->function->code(work->arguments, i, work->size);
        pthread_mutex_lock(&lock);
    }
}
static void *serve(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    for (;;) {
        UNTIL(stream->first);
        Work *work = stream->first;
        if (work->kind != RECORD && work->kind != WAIT) {
            pthread_mutex_unlock(&lock);
            usleep(rand() % MAX_DELAY_US);
            pthread_mutex_lock(&lock);
        }
        perform(work);
        stream->first = work->next, stream->finished++;
        drop(work->mark), free(work->staged), free(work);
        pthread_cond_broadcast(&changed);
    }
    return NULL;
}
static int add_node(Node **out, Graph *graph, Node **after, size_t count, Work *work);
static int enqueue(Stream *stream, Work work) {
    Graph *graph = stream->capture;
    if (graph) return add_node(&(Node *){0}, graph, graph->nodes + graph->count - 1, graph->count > 0, &work);
    Work *copy = memcpy(malloc(sizeof work), &work, sizeof work);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy, stream->queued++;
    if (work.mark) work.mark->references++;
    return pthread_cond_broadcast(&changed);
}
static int finish(Stream *stream) { u64 queued = stream->queued; UNTIL(stream->finished >= queued); return fault; }
static Stream *new_stream(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, serve, streams[stream_count] = NEW(Stream, STREAM, CONTEXT));
    return streams[stream_count++];
}
int cuStreamCreate(Stream **out, unsigned non_blocking) {
    CURRENT; REQUIRE(non_blocking && stream_count < MAX_STREAMS, UNSUPPORTED);
    return *out = new_stream(), 0;
}
int cuStreamSynchronize(Stream *stream) { OUTSIDE_CAPTURE(stream); return finish(stream); }
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    OUTSIDE_CAPTURE(stream); LIVE(event, EVENT); REQUIRE(event->mark, INVALID);
    return enqueue(stream, (Work){WAIT, .mark = event->mark});
}
int cuEventCreate(Event **out, unsigned flags) { CURRENT; return *out = NEW(Event, EVENT, !(flags & 2), CONTEXT), 0; }
int cuEventDestroy(Event *event) { HEALTHY; LIVE(event, EVENT); return drop(event->mark), event->tag = 0; }
int cuEventRecord(Event *event, Stream *stream) {
    OUTSIDE_CAPTURE(stream); LIVE(event, EVENT); REQUIRE(event->context == CONTEXT, BAD_HANDLE);
    drop(event->mark);
    return enqueue(stream, (Work){RECORD, .mark = event->mark = NEW(Mark, 1)});
}
int cuCtxRecordEvent(void *context, Event *event) {  // on a stream that follows all the others
    CURRENT; LIVE(event, EVENT); REQUIRE(event->context == context, BAD_HANDLE);
    static Stream *joining;
    joining = joining ?: new_stream();
    for (int i = 0; i < stream_count; i++) {
        REQUIRE(!streams[i]->capture, UNSUPPORTED);
        if (streams[i] == joining || !streams[i]->first) continue;
        Mark *mark = NEW(Mark, 0);
        enqueue(streams[i], (Work){RECORD, .mark = mark}), enqueue(joining, (Work){WAIT, .mark = mark});
    }
    drop(event->mark);
    return enqueue(joining, (Work){RECORD, .mark = event->mark = NEW(Mark, 1)});
}
int cuEventQuery(Event *event) { HEALTHY; LIVE(event, EVENT); return event->mark && !event->mark->reached ? NOT_READY : 0; }
int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    HEALTHY; LIVE(start, EVENT); LIVE(end, EVENT); REQUIRE(start->timed && end->timed && start->mark && end->mark, BAD_HANDLE);
    if (!start->mark->reached || !end->mark->reached) return NOT_READY;
    return *milliseconds = (int64_t)(end->mark->time - start->mark->time) / 1e6, 0;
}

// Copies. As in CUDA, a pageable source is read before the call returns, and a pageable destination is waited for.
// So is any copy within the host's memory.

int cuMemcpyAsync(u64 to, u64 from, size_t size, Stream *stream) {
    ON(stream);
    if (!size) return 0;
    REQUIRE((pageable(to) || block_at(to, size)) && (pageable(from) || block_at(from, size)), INVALID);
    REQUIRE(!stream->capture || !(pageable(to) || pageable(from)), UNSUPPORTED);
    void *staged = pageable(from) ? memcpy(malloc(size), (void *)from, size) : NULL;
    enqueue(stream, (Work){COPY, 0, to, from, size, staged, 2 * on_host(to) + on_host(from)});
    return pageable(to) || (!stream->capture && on_host(to) && on_host(from)) ? finish(stream) : 0;
}

// Modules and launches. Only the entries' names and parameters are read from PTX.

int cuModuleLoadDataEx(Module **out, const char *text, unsigned count, int *options, void **values) {
    CURRENT;
    if (!strstr(text, ".version")) return BAD_IMAGE;
    int open = 0;
    for (const char *c = text; *c; c++) open += (*c == '{') - (*c == '}');
    return open || !strchr(text, '{') ? BAD_PTX : (*out = NEW(Module, MODULE, strdup(text)), 0);
}
int cuModuleUnload(Module *module) { CURRENT; LIVE(module, MODULE); return module->tag = 0; }
static void *symbol(const char *name) {
    Dl_info self;
    dladdr(symbol, &self);
    return dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
}
int cuModuleGetFunction(Function **out, Module *module, const char *name) {
    CURRENT; LIVE(module, MODULE);
    char head[512], *at;
    snprintf(head, sizeof head, ".entry %s(", name);
    if (!(at = strstr(module->text, head))) return NOT_FOUND;
    Kernel *code = symbol(name);
    REQUIRE(code, UNSUPPORTED);
    Function *function = *out = NEW(Function, FUNCTION, module, code, .shared = 48 << 10);
    for (char *end = strchr(at, ')'); (at = strstr(at + 1, ".param .")) && at < end;)
        function->sizes[function->count++] = atoi(at + 9) / 8;
    return 0;
}
int cuFuncGetParamInfo(Function *function, size_t index, size_t *offset, size_t *size) {
    HEALTHY; LIVE(function, FUNCTION);
    if (index >= (size_t)function->count) return INVALID;
    for (size_t i = 0, end = 0; i <= index; i++, end = *offset + *size)
        *size = function->sizes[i], *offset = (end + *size - 1) / *size * *size;
    return 0;
}
int cuFuncGetAttribute(int *out, int attribute, Function *function) {
    HEALTHY; LIVE(function, FUNCTION);
    return *out = attribute == 0 ? 1024 : attribute == 8 ? function->shared : 0, 0;
}
int cuFuncSetAttribute(Function *function, int attribute, int value) {
    HEALTHY; LIVE(function, FUNCTION); REQUIRE(attribute == 8 && value <= 227 << 10, INVALID);
    return function->shared = value, 0;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, Function *function, int threads, size_t shared) {
    CURRENT; LIVE(function, FUNCTION);
    return *out = shared > 48 << 10 ? 1 : 2, 0;
}
static int describe_launch(Work *work, const KernelNode *p) {
    LIVE(p->function, FUNCTION); LIVE(p->function->module, MODULE);
    u64 groups = (u64)p->grid[0] * p->grid[1] * p->grid[2], threads = p->block[0] * p->block[1] * p->block[2];
    REQUIRE(groups && p->grid[0] < 1u << 31 && threads && threads <= 1024 && p->shared <= (unsigned)p->function->shared, INVALID);
    REQUIRE(!p->extra && (p->arguments || !p->function->count), INVALID);
    *work = (Work){LAUNCH, .size = groups * threads, .function = p->function};
    for (int i = 0; i < p->function->count; i++) memcpy(&work->arguments[i], p->arguments[i], p->function->sizes[i]);
    return 0;
}
int cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, Stream *stream, void **arguments, void **extra) {
    ON(stream);
    Work work;
    return describe_launch(&work, &(KernelNode){function, {gx, gy, gz}, {bx, by, bz}, shared, arguments, extra})
        ?: (launches++, enqueue(stream, work));
}

// Graphs

static Graph *new_graph(void) {
    return NEW(Graph, GRAPH, .nodes = calloc(MAX_NODES, sizeof(Node *)), .work = calloc(MAX_NODES, sizeof(Work)));
}
static Work *work_of(Graph *graph) { return memcpy(calloc(graph->count, sizeof(Work)), graph->work, graph->count * sizeof(Work)); }
static Work replay(Graph *graph) { return (Work){REPLAY, .staged = work_of(graph), .graph = graph}; }
int cuGraphCreate(Graph **out, unsigned flags) { HEALTHY; return *out = new_graph(), 0; }
int cuStreamBeginCapture(Stream *stream, int mode) { OUTSIDE_CAPTURE(stream); return stream->capture = new_graph(), 0; }
int cuStreamIsCapturing(Stream *stream, int *out) { ON(stream); return *out = !!stream->capture, 0; }
int cuStreamEndCapture(Stream *stream, Graph **out) {
    ON(stream); REQUIRE(stream->capture, INVALID);
    return *out = stream->capture, stream->capture = NULL, 0;
}
static int add_node(Node **out, Graph *graph, Node **after, size_t count, Work *work) {
    LIVE(graph, GRAPH); REQUIRE(graph->count < MAX_NODES, UNSUPPORTED);
    Node *node = *out = NEW(Node, NODE, graph->count, count, calloc(count, sizeof(int)), graph);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(after[i]->tag == NODE && after[i]->graph == graph, INVALID);
        for (size_t k = 0; k < i; k++) REQUIRE(after[k] != after[i], INVALID);
        node->after[i] = after[i]->index;
    }
    return graph->work[graph->count] = *work, graph->nodes[graph->count++] = node, 0;
}
// An update keeps a child's shape, and the kind of memory at each end of a copy.
static int replaces(Work *new, Work *old) {
    int same = new->kind == old->kind && (new->kind != REPLAY || new->graph->count == old->graph->count);
    for (int i = 0; same && new->kind == REPLAY && i < new->graph->count; i++)
        same = replaces((Work *)new->staged + i, (Work *)old->staged + i);
    return same && new->sides == old->sides;
}
static int set_node(Graph *executable, Node *node, Work work) {
    LIVE(executable, EXECUTABLE); LIVE(node, NODE); REQUIRE(node->graph == executable->source && node->graph->tag, INVALID);
    return replaces(&work, &executable->work[node->index]) ? executable->work[node->index] = work, 0 : INVALID;
}
int cuGraphAddKernelNode(Node **out, Graph *graph, Node **after, size_t count, const KernelNode *p) {
    CURRENT; Work work; return describe_launch(&work, p) ?: add_node(out, graph, after, count, &work);
}
int cuGraphAddChildGraphNode(Node **out, Graph *graph, Node **after, size_t count, Graph *child) {
    CURRENT; LIVE(child, GRAPH); Work work = replay(child); return add_node(out, graph, after, count, &work);
}
int cuGraphExecKernelNodeSetParams(Graph *executable, Node *node, const KernelNode *p) {
    CURRENT; Work work; return describe_launch(&work, p) ?: set_node(executable, node, work);
}
int cuGraphExecChildGraphNodeSetParams(Graph *executable, Node *node, Graph *child) {
    CURRENT; LIVE(child, GRAPH); return set_node(executable, node, replay(child));
}
int cuGraphInstantiateWithFlags(Graph **out, Graph *graph, u64 flags) {
    CURRENT; LIVE(graph, GRAPH);
    return *out = NEW(Graph, EXECUTABLE, graph->count, graph, graph->nodes, work_of(graph)), 0;
}
int cuGraphLaunch(Graph *executable, Stream *stream) {
    OUTSIDE_CAPTURE(stream); LIVE(executable, EXECUTABLE);
    return graph_launches++, enqueue(stream, replay(executable));
}
int cuGraphDestroy(Graph *graph) { HEALTHY; LIVE(graph, GRAPH); return free(graph->work), graph->tag = 0; }
int cuGraphExecDestroy(Graph *graph) { HEALTHY; LIVE(graph, EXECUTABLE); return free(graph->work), graph->tag = 0; }

// Devices and contexts. The devices share their memory and their faults.

int cuInit(unsigned flags) {
    if (process) return process == getpid() ? 0 : NOT_INITIALIZED;
    next_address = base = (u64)mmap(NULL, 2 * SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    return process = getpid(), legacy = new_stream(), 0;
}
int cuDriverGetVersion(int *out) { return *out = 13000, 0; }
int cuDeviceGetCount(int *out) { STARTED; return *out = DEVICES, 0; }
int cuDeviceGet(int *out, int index) { STARTED; return *out = index, index < 0 || index >= DEVICES ? BAD_DEVICE : 0; }
int cuDeviceGetName(char *out, int size, int device) { STARTED; return snprintf(out, size, "Test double, no GPU"), 0; }
int cuDeviceTotalMem(size_t *out, int device) { STARTED; return *out = capacity, 0; }
int cuDeviceGetAttribute(int *out, int attribute, int device) {
    static const int known[128] = {[1] = 1024, [5] = INT32_MAX, [6] = 65535, [7] = 65535, [8] = 48 << 10, [16] = 4,
                                   [39] = 2048, [75] = 9, [81] = 228 << 10, [97] = 227 << 10};
    STARTED; REQUIRE(attribute == 76 || (attribute < 128 && known[attribute]), UNSUPPORTED);
    return *out = known[attribute], 0;
}
int cuDevicePrimaryCtxRetain(void **out, int device) { HEALTHY; return *out = &contexts[device], 0; }
int cuCtxGetCurrent(void **out) { STARTED; return *out = CONTEXT, 0; }
int cuCtxPushCurrent(char *context) {
    STARTED; REQUIRE((u64)(context - contexts) < DEVICES && depth < 16, BAD_CONTEXT);
    return stack[depth++] = context, 0;
}
int cuCtxPopCurrent(void **out) { STARTED; REQUIRE(depth, BAD_CONTEXT); depth--; return out ? *out = stack[depth] : 0, 0; }
int cuCtxSynchronize(void) { CURRENT; return drain(); }
int cuThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; return capture_mode = *mode, *mode = old, 0; }

// cuda-bindings asks for plain names, and native callers link to versioned ones.
int cuGetProcAddress_v2(const char *name, void **out, int version, u64 flags, int *result) {
    *out = symbol(name);
    return result ? *result = !*out : 0, 0;
}
#define VERSIONED(name) extern typeof(name) name##_v2 __attribute__((alias(#name)))
VERSIONED(cuCtxPushCurrent); VERSIONED(cuCtxPopCurrent); VERSIONED(cuGraphAddKernelNode);
VERSIONED(cuGraphExecKernelNodeSetParams);

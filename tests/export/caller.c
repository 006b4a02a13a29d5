// Calls the library of sample.py and of `accumulate` as a user would. With -DON_GPU its tensors are on the first GPU.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ops.h"

#define EXPECT(condition) ((condition) ? (void)0 : (printf("line %d (%s)\n", __LINE__, ops_error()), exit(1)))
#define FAILS(call, code, text) EXPECT((call) == code && strstr(ops_error(), text))
#define NEW(type, ...) make(type, sizeof((int64_t[]){__VA_ARGS__}) / 8, (int64_t[]){__VA_ARGS__})
#define AT(type, tensor) ((type *)(tensor).data)
static const DLDataType F32 = {kDLFloat, 32, 1}, F64 = {kDLFloat, 64, 1}, I32 = {kDLInt, 32, 1}, I64 = {kDLInt, 64, 1};
static _Thread_local void *stream;

#ifdef ON_GPU
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuStreamCreate(void **, int);
int cuMemAllocManaged(void **, size_t, int), cuStreamSynchronize(void *), cuStreamBeginCapture_v2(void *, int);
int cuStreamEndCapture(void *, void **), cuGraphInstantiateWithFlags(void **, void *, uint64_t),
    cuGraphLaunch(void *, void *);
static const DLDevice DEVICE = {kDLCUDA, 0};
static void *allocate(size_t bytes) { void *data; return EXPECT(!cuMemAllocManaged(&data, bytes + 1, 1)), data; }
static int done(int code) { return code ? code : cuStreamSynchronize(stream); }
static void begin(void) {
    void *context;
    EXPECT(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context) &&
           !cuStreamCreate(&stream, 1));
}
#else
static const DLDevice DEVICE = {kDLCPU, 0};
static void *allocate(size_t bytes) { return malloc(bytes + 1); }
static int done(int code) { return code; }
static void begin(void) {}
#endif

static DLTensor make(DLDataType dtype, int rank, const int64_t *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++) count *= shape[axis];
    DLTensor made = {allocate(count * 8), DEVICE, rank, dtype, memcpy(malloc(8 * rank), shape, 8 * rank), NULL, 0};
    for (int64_t at = 0; at < count; at++)
        if (dtype.code == kDLInt) AT(int64_t, made)[at] = at % 7;
        else if (dtype.bits == 64) AT(double, made)[at] = sin(at);
        else AT(float, made)[at] = sin(at);
    return made;
}

static void *normalises(void *sizes) {
    int64_t rows = ((int64_t *)sizes)[0], d = ((int64_t *)sizes)[1], shape[4];
    begin();
    DLTensor x = NEW(F32, 2, rows, d), weight = NEW(F32, d), y = {.ndim = 4, .shape = shape};
    EXPECT(!ops_rms_norm_shapes(&x, &weight, 0.5, &y));
    EXPECT(y.ndim == 3 && shape[0] == 2 && shape[1] == rows && shape[2] == d && y.dtype.bits == 32);
    y.data = allocate(8 * rows * d);
    for (int turn = 0; turn < 20; turn++) EXPECT(!done(ops_rms_norm(&x, &weight, 0.5, &y, stream)));
    for (int64_t row = 0; row < 2 * rows; row++) {
        double total = 0;
        for (int64_t at = 0; at < d; at++) total += pow(AT(float, x)[row * d + at], 2);
        for (int64_t at = 0; at < d; at++)
            EXPECT(fabs(AT(float, y)[row * d + at] - sin(row * d + at) / sqrt(total / d + 0.5) * sin(at)) < 1e-5);
    }
    return NULL;
}

int main(void) {
    int64_t sizes[][2] = {{32, 1000}, {9, 20000}, {1, 300007}, {5, 7}, {0, 3}, {3, 0}, {1, 1}};
    pthread_t threads[7];
    begin();
    for (int at = 0; at < 7; at++) pthread_create(&threads[at], NULL, normalises, sizes[at]);
    for (int at = 0; at < 7; at++) pthread_join(threads[at], NULL);

    DLTensor a = NEW(F64, 2, 3), b = NEW(F64, 2, 1), c = NEW(F64, 2, 3);
    a.strides = (int64_t[]){1, 2};
    FAILS(ops_activate(&a, &b, NULL, 0, &c, stream), OPWRIGHT_UNSUPPORTED, "exported only for (x=float32");
    EXPECT(!done(ops_activate(&a, &b, "ow.exp", 0.1, &c, stream)));
    for (int at = 0; at < 6; at++)
        EXPECT(fabs(AT(double, c)[at] - exp(sin(at / 3 + at % 3 * 2)) * sin(at / 3) - 0.1) < 1e-12);

    DLTensor values = NEW(I64, 700000), counts = NEW(I64, 7), few = NEW(I64, 6);
    EXPECT(!done(ops_histogram(&values, 7, &counts, stream)));
    for (int at = 0; at < 7; at++) EXPECT(AT(int64_t, counts)[at] == 100000);
    FAILS(ops_histogram(&values, 6, &few, stream), OPWRIGHT_CHECK_FAILED, "programs.py, line");
    FAILS(ops_histogram(&values, -1, &few, stream), OPWRIGHT_BAD_ARGUMENT, "do not fit `n -> bins`");
    FAILS(ops_histogram(&values, 7, &few, stream), OPWRIGHT_BAD_ARGUMENT, "out0 lacks");
    FAILS(ops_histogram(NULL, 7, &counts, stream), OPWRIGHT_BAD_ARGUMENT, "values is missing");
    FAILS(ops_histogram(&counts, 7, &counts, stream), OPWRIGHT_BAD_ARGUMENT, "may overlap values");

    DLTensor x = NEW(F32, 3, 20), cut = NEW(F32, 3, 20), zeros = NEW(I32, 10), row = NEW(F32, 20), one = NEW(F32, 1);
    FAILS(ops_leading(&x, 4, 2, &cut, &zeros, stream), OPWRIGHT_BAD_ARGUMENT, "needs strides");
    cut.strides = (int64_t[]){20, 1};
    FAILS(ops_leading(&x, 4, 0, &cut, &zeros, stream), OPWRIGHT_BAD_ARGUMENT, "do not fit");
    EXPECT(!done(ops_leading(&x, 4, 2, &cut, &zeros, stream)));
    EXPECT(cut.shape[1] == 4 && AT(float, cut)[43] == AT(float, x)[43] && AT(int32_t, zeros)[9] == 0);
    FAILS(ops_rms_norm_shapes(&x, &one, 0, &cut), OPWRIGHT_BAD_ARGUMENT, "x=float32[3, 20], weight=float32[1]");
    FAILS(ops_rms_norm_shapes(&x, &row, 0, &one), OPWRIGHT_BAD_ARGUMENT, "room for 2");

    EXPECT(!done(ops_accumulate(&x, &row, stream)) && AT(float, x)[41] == (float)sin(41) + (float)sin(1));
    EXPECT(!done(ops_accumulate(&one, NULL, stream)) && AT(float, one)[0] == 1);
    FAILS(ops_accumulate(&row, &x, stream), OPWRIGHT_BAD_ARGUMENT, "cannot broadcast");
    x.strides = (int64_t[]){10, 1};
    FAILS(ops_accumulate(&x, &row, stream), OPWRIGHT_BAD_ARGUMENT, "in one place");

#ifdef ON_GPU
    void *graph, *executable;
    EXPECT(!cuStreamBeginCapture_v2(stream, 0) && !cuCtxSetCurrent(NULL) && !ops_accumulate(&one, NULL, stream));
    FAILS(ops_histogram(&values, 7, &counts, stream), OPWRIGHT_UNSUPPORTED, "cannot capture");
    void *captured = stream;
    begin();
    EXPECT(!cuStreamEndCapture(captured, &graph) && !cuGraphInstantiateWithFlags(&executable, graph, 0));
    EXPECT(!cuGraphLaunch(executable, stream) && !done(cuGraphLaunch(executable, stream)) && AT(float, one)[0] == 3);
#else
    int status;
    if (!fork()) alarm(20), normalises(sizes[1]), exit(0);
    EXPECT(wait(&status) > 0 && status == 0);
#endif
    return puts("passed"), 0;
}

// Runs a plan through the CUDA driver, which is loaded when a tensor on a GPU first comes.
#include <dlfcn.h>
#include <pthread.h>

#include "core.h"

enum { CUDA_12 = 12000, OUT_OF_MEMORY = 2, MOST_DEVICES = 64, PLAIN_SHARED_BYTES = 48 << 10 };
enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, MAX_DYNAMIC_SHARED_BYTES = 8, RELEASE_THRESHOLD = 4 };
typedef struct { int pinned, handles, on_device, device; char unused[72]; } PoolProperties;

#define FUNCTIONS(X) \
    X(cuInit, unsigned) \
    X(cuGetErrorName, int, const char **) \
    X(cuDeviceGetAttribute, int *, int, int) \
    X(cuDevicePrimaryCtxRetain, void **, int) \
    X(cuCtxPushCurrent, void *) \
    X(cuCtxPopCurrent, void **) \
    X(cuLibraryLoadData, void **, const char *, void *, void *, unsigned, void *, void *, unsigned) \
    X(cuLibraryGetKernel, void **, void *, const char *) \
    X(cuKernelSetAttribute, int, int, void *, int) \
    X(cuLaunchKernel, void *, int, int, int, int, int, int, int, void *, void **, void **) \
    X(cuMemPoolCreate, void **, const PoolProperties *) \
    X(cuMemPoolSetAttribute, void *, int, void *) \
    X(cuMemAllocFromPoolAsync, char **, size_t, void *, void *) \
    X(cuMemFreeAsync, void *, void *) \
    X(cuMemsetD8Async, void *, unsigned char, size_t, void *) \
    X(cuMemcpyAsync, void *, const void *, size_t, void *) \
    X(cuStreamIsCapturing, void *, int *) \
    X(cuStreamSynchronize, void *) \
    X(cuThreadExchangeStreamCaptureMode, int *)
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct Gpu { void *context, *pool; Machine machine; } gpus[MOST_DEVICES];

static bool load_driver(void) {
    static bool loaded;
    if (loaded) return true;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*find)(const char *, void *, int, uint64_t, void *) = driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
#define FIND(name, ...) && !find(#name, &name, CUDA_12, 0, NULL) && name
    return loaded = find FUNCTIONS(FIND);
}

static int explained(const Op *op, int result) {
    const char *name = NULL;
    if (!result) return OPWRIGHT_OK;
    cuGetErrorName(result, &name);
    int code = result == OUT_OF_MEMORY ? OPWRIGHT_NO_MEMORY : OPWRIGHT_CUDA_ERROR;
    return ow_fail(op, code, "the CUDA driver reports %s (%d)", name ?: "an error", result);
}

static int open_gpu(struct Gpu *gpu, DLDevice device) {
    int at = device.device_id, units, major, minor;
    int result = cuInit(0) ?: cuDeviceGetAttribute(&units, MULTIPROCESSORS, at) ?: cuDeviceGetAttribute(&major, MAJOR, at)
        ?: cuDeviceGetAttribute(&minor, MINOR, at) ?: cuDevicePrimaryCtxRetain(&gpu->context, at);
    if (!result) gpu->machine = (Machine){device, 10 * major + minor, units};
    return result;
}

int ow_find_gpu(const Op *op, DLDevice device, Machine *found) {
    if (device.device_id < 0 || device.device_id >= MOST_DEVICES)
        return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "a GPU has a number from 0 to %d", MOST_DEVICES - 1);
    struct Gpu *gpu = &gpus[device.device_id];
    pthread_mutex_lock(&lock);
    int code = !load_driver() ? ow_fail(op, OPWRIGHT_UNSUPPORTED, "this machine has no driver for CUDA 12 or later")
        : gpu->machine.units ? OPWRIGHT_OK : explained(op, open_gpu(gpu, device));
    *found = gpu->machine;
    pthread_mutex_unlock(&lock);
    return code;
}

// The pool is the library's own, since the device's gives its memory back whenever a stream is waited for.
static int make_ready(const Plan *plan, struct Gpu *gpu, bool allocates) {
    int count = 0, result = 0, mode = 2;  // relaxed, as a first call may come while a graph is being captured
    while (plan->names[count]) count++;
    void *library;
    pthread_mutex_lock(&lock);
    cuThreadExchangeStreamCaptureMode(&mode);
    if (count && !plan->kernels[count - 1]) {
        result = cuLibraryLoadData(&library, plan->ptx, NULL, NULL, 0, NULL, NULL, 0);
        for (int at = 0; at < count; at++)
            result = result ?: cuLibraryGetKernel(&plan->kernels[at], library, plan->names[at]);
    }
    if (allocates && !gpu->pool)
        result = result ?: cuMemPoolCreate(&gpu->pool, &(PoolProperties){1, 0, 1, gpu->machine.device.device_id})
            ?: cuMemPoolSetAttribute(gpu->pool, RELEASE_THRESHOLD, &(uint64_t){256 << 20});
    cuThreadExchangeStreamCaptureMode(&mode);
    pthread_mutex_unlock(&lock);
    return result;
}

static int32_t launch(const Launcher *launcher, void *kernel, const int64_t *args, int64_t count, int64_t groups,
                      int64_t threads, int64_t shared, void *stream) {
    void *pointers[count + 1];
    for (int at = 0; at < count; at++) pointers[at] = (void *)&args[at];
    return (shared > PLAIN_SHARED_BYTES
                ? cuKernelSetAttribute(MAX_DYNAMIC_SHARED_BYTES, shared, kernel, launcher->device)
                : 0)
               ?: cuLaunchKernel(kernel, groups, 1, 1, threads, 1, 1, shared, stream, pointers, NULL);
}

static int submit(Call *call, struct Gpu *gpu, size_t word_bytes, void *stream) {
    size_t head = (word_bytes + 255) & -256, bytes = head + call->scratch_bytes;
    char *memory = NULL;
    int result = make_ready(call->plan, gpu, bytes)
                     ?: bytes ? cuMemAllocFromPoolAsync(&memory, bytes, gpu->pool, stream)
                              : 0;
    if (result) return result;
    ow_place(call, memory, memory + head);
    Launcher launcher = {launch, (int64_t *)memory, 1, call->plan->kernels, gpu->machine.device.device_id};
    if (word_bytes) result = cuMemsetD8Async(memory, 0, word_bytes, stream);
    result = result ?: -call->plan->run(call->frame, call->written, &launcher, stream);
    if (word_bytes) result = result ?: cuMemcpyAsync(call->words, memory, word_bytes, stream);
    int freed = memory ? cuMemFreeAsync(memory, stream) : 0, waited = word_bytes ? cuStreamSynchronize(stream) : 0;
    return result ?: freed ?: waited;
}

int ow_run_on_gpu(Call *call, void *stream) {
    struct Gpu *gpu = &gpus[call->machine.device.device_id];
    int counts = call->variant->count_count, captures = 0, result = cuCtxPushCurrent(gpu->context);
    if (result) return explained(call->op, result);
    size_t word_bytes = counts || call->plan->sites[0] ? 16 * (1 + counts) : 0;
    call->words[0] = 0;
    if (word_bytes) result = cuStreamIsCapturing(stream, &captures);
    if (!captures) result = result ?: submit(call, gpu, word_bytes, stream);
    cuCtxPopCurrent(&(void *){NULL});
    if (!captures) return explained(call->op, result);
    return ow_fail(call->op, OPWRIGHT_UNSUPPORTED,
                   "a CUDA graph cannot capture it, as it waits for its checks or sizes");
}

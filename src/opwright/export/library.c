// What the functions of a C library do: they check the caller's memory, and bring their own threads.
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

// From runtime/pool.ll.
void parallel(Kernel *kernel, const int64_t *args, int64_t groups);
extern int64_t limit;
extern int32_t busy, workers, sleepers, active, caller_sleeps;
extern void *job;

static void restart_in_child(void) { busy = workers = sleepers = active = caller_sleeps = 0, job = NULL; }
static void start_pool(void) { limit = ow_cpu().units, pthread_atfork(NULL, NULL, restart_in_child); }

static int32_t launch(const Launcher *launcher, void *kernel, const int64_t *args, int64_t count, int64_t groups,
                      int64_t threads, int64_t shared, void *stream) {
    return parallel(kernel, args, groups), 0;
}

typedef struct { const char *name; uintptr_t low, high; bool written, dense, folded; } Span;

// `folded` says that two elements may share a place: some stride stays within the reach of the smaller ones.
static Span span_of(const DLTensor *tensor, bool written) {
    int64_t strides[MOST_AXES], bytes = tensor->dtype.bits / 8, dense = 1;
    uintptr_t start = (uintptr_t)tensor->data + tensor->byte_offset;
    Span span = {"", start, start + bytes, written, true, false};
    ow_strides(tensor, strides);
    for (int axis = tensor->ndim - 1; axis >= 0; dense *= tensor->shape[axis--]) {
        if (tensor->shape[axis] == 0) return (Span){.dense = true};
        if (tensor->shape[axis] == 1) continue;
        *(strides[axis] < 0 ? &span.low : &span.high) += strides[axis] * (tensor->shape[axis] - 1) * bytes;
        span.dense &= strides[axis] == dense;
        int64_t reach = 0;
        for (int other = 0; other < tensor->ndim; other++)
            if (other != axis && labs(strides[other]) <= labs(strides[axis]))
                reach += labs(strides[other]) * (tensor->shape[other] - 1);
        span.folded |= labs(strides[axis]) <= reach;
    }
    return span;
}

static int check_memory(const Call *call, DLTensor *const *outputs) {
    const Op *op = call->op;
    Span spans[MOST_PARAMETERS + MOST_WRITTEN];
    for (int at = 0, count = 0; at < op->parameter_count + op->output_count; at++) {
        int output = at - op->parameter_count;
        const DLTensor *tensor = output < 0 ? call->arguments[at].tensor : outputs[output];
        if (!tensor) continue;
        Span *span = &spans[count++];
        *span = span_of(tensor, output >= 0 || op->parameters[at].mutated);
        const char *problem = NULL, *other = "";
        if (memcmp(&tensor->device, &call->machine.device, sizeof(DLDevice)))
            problem = "is on another device than the rest";
        else if (span->high && !tensor->data) problem = "has no data";
        else if (output >= 0 && (!span->dense || span->low % 16))
            problem = "must be contiguous and aligned to 16 bytes";
        else if (span->written && span->folded) problem = "is mutated, but two of its elements may be in one place";
        for (Span *earlier = spans; earlier < span && !problem; earlier++)
            if ((span->written || earlier->written) && span->low < earlier->high && earlier->low < span->high)
                problem = "may overlap ", other = earlier->name;
        span->name = output < 0 ? op->parameters[at].name : "an output";
        if (problem) return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "%s %s%s", span->name, problem, other);
    }
    return OPWRIGHT_OK;
}

static int check_output(const Call *call, int at, const DLTensor *given) {
    int64_t shape[MOST_AXES];
    DLTensor wanted = {.shape = shape};
    ow_describe(call, at, &wanted);
    bool fits = given->ndim == wanted.ndim && !memcmp(&given->dtype, &wanted.dtype, sizeof wanted.dtype);
    if (!fits || (wanted.ndim && (!given->shape || memcmp(given->shape, shape, wanted.ndim * sizeof *shape)))) {
        ow_fail(call->op, 0, "out%d lacks the dtype or shape that the _shapes function gives: ", at);
        return ow_say_tensor(&wanted), OPWRIGHT_BAD_ARGUMENT;
    }
    for (const Count *count = call->variant->counts; count < call->variant->counts + call->variant->count_count;
         count++)
        if (count->output == at && count->axis > 0 && !given->strides)
            return ow_fail(call->op, OPWRIGHT_BAD_ARGUMENT, "out%d needs strides, as an inner axis of it will be cut",
                           at);
    return OPWRIGHT_OK;
}

static int describe_output(const Call *call, int at, DLTensor *given) {
    int rank = call->rank + call->variant->results[at].axes;
    if (rank && (given->ndim < rank || !given->shape))
        return ow_fail(call->op, OPWRIGHT_BAD_ARGUMENT, "out%d needs room for %d sizes; say how many it has in ndim",
                       at, rank);
    return ow_describe(call, at, given), OPWRIGHT_OK;
}

int ow_call(const Op *op, const Argument *arguments, DLTensor *const *outputs, bool runs, void *stream) {
    const DLTensor *first = NULL;
    for (int at = 0; at < op->parameter_count; at++) first = first ?: arguments[at].tensor;
    for (int at = 0; at < op->output_count; at++) {
        if (!outputs[at]) return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "out%d is missing", at);
        first = first ?: outputs[at];
    }
    DLDevice device = first ? first->device : ow_cpu().device;
    if (device.device_type != kDLCPU && device.device_type != kDLCUDA)
        return ow_fail(op, OPWRIGHT_UNSUPPORTED, "it runs on kDLCPU and kDLCUDA, not on device type %d",
                       device.device_type);
    bool on_cpu = device.device_type == kDLCPU;
    Machine machine = runs && on_cpu ? ow_cpu() : (Machine){device, INT_MAX, 1};
    machine.device = device;
    Call call;
    int code = (runs && !on_cpu ? ow_find_gpu(op, device, &machine) : 0) ?: ow_prepare(&call, op, arguments, machine);
    for (int at = 0; at < op->output_count; at++) {
        code = code ?: runs ? check_output(&call, at, outputs[at]) : describe_output(&call, at, outputs[at]);
        call.written[at] = *outputs[at];
    }
    if (code || !runs || (code = check_memory(&call, outputs))) return code;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_pool);
    return (on_cpu ? ow_run_on_cpu(&call, (Launcher){launch}, NULL) : ow_run_on_gpu(&call, stream))
               ?: ow_finish(&call, outputs);
}

// Checks the arguments of a call, finds the first plan that accepts them, and runs it on a CPU.
#define _GNU_SOURCE
#include "core.h"

#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#define MOST_ELEMENTS (1ll << 48)
enum { MESSAGE_BYTES = 2048, MOST_THREADS = 1024, UNFIT = 1 };

_Thread_local char ow_message[MESSAGE_BYTES];

#define SAY(...) snprintf(ow_message + strlen(ow_message), MESSAGE_BYTES - strlen(ow_message), __VA_ARGS__)

int ow_fail(const Op *op, int code, const char *format, ...) {
    va_list values;
    va_start(values, format);
    int used = snprintf(ow_message, MESSAGE_BYTES, "%.200s: ", op->name);
    vsnprintf(ow_message + used, MESSAGE_BYTES - used, format, values);
    va_end(values);
    return code;
}

void ow_say_tensor(const DLTensor *tensor) {
    static const char *const types[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    DLDataType dtype = tensor->dtype;
    if (dtype.code < 7 && dtype.lanes == 1) SAY("%s%d[", types[dtype.code], dtype.bits);
    else SAY("{code %d, bits %d, lanes %d}[", dtype.code, dtype.bits, dtype.lanes);
    for (int axis = 0; axis < tensor->ndim; axis++) SAY("%s%ld", axis ? ", " : "", tensor->shape[axis]);
    SAY("]");
}

static int with_arguments(const Call *call, int code) {
    for (int at = 0; at < call->op->parameter_count; at++) {
        const Argument *given = &call->arguments[at];
        double real;
        memcpy(&real, &given->word, sizeof real);
        SAY("%s%s=", at ? ", " : "; got ", call->op->parameters[at].name);
        if (given->kind == TENSOR) ow_say_tensor(given->tensor);
        else if (given->kind == FLOAT) SAY("%#g", real);
        else if (given->kind == INT || given->kind == BOOL) SAY("%ld", given->word);
        else SAY("%s", given->kind == CONST ? given->text : "None");
    }
    return code;
}

// The machine

static Machine cpu = {{kDLCPU, 0}, 1, 1};

static void look_at_cpu(void) {
#ifdef __x86_64__
#define HAS(word, bits) (((word) & (bits)) == (bits))
    unsigned basic = 0, wide = 0, extra = 0, saved = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &basic, &d);
    __get_cpuid_count(7, 0, &a, &wide, &c, &d);
    __get_cpuid(0x80000001, &a, &b, &extra, &d);
    if (basic & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that Linux keeps
    bool v2 = HAS(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B);
    bool v3 = v2 && HAS(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) && HAS(wide, bit_AVX2 | bit_BMI | bit_BMI2) &&
              HAS(extra, bit_LZCNT | bit_LAHF_LM) && HAS(saved, 0x6);
    bool v4 =
        v3 && HAS(wide, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) && HAS(saved, 0xe0);
    cpu.level += v2 + v3 + v4;
#endif
    cpu_set_t allowed;
    long threads = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed), quota, period;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (file && fscanf(file, "%ld %ld", &quota, &period) == 2 && quota > 0 && quota < threads * period)
        threads = (quota + period - 1) / period;
    if (file) fclose(file);
    const char *text = getenv("OPWRIGHT_NUM_THREADS");
    char *end;
    if (text && *text && ((threads = strtol(text, &end, 10)) > MOST_THREADS || *end)) threads = 0;
    cpu.units = threads;
}

Machine ow_cpu(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_at_cpu);
    return cpu;
}

// Arguments

static bool is_addressable(const int64_t *shape, int rank) {
    int64_t room = 1;
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] < 0 || __builtin_mul_overflow(room, shape[axis] ?: 1, &room)) return false;
    return room <= MOST_ELEMENTS;
}

int ow_check_tensor(const Op *op, const char *name, const DLTensor *tensor) {
    if (!tensor) return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "%s is missing", name);
    if (tensor->ndim < 0 || tensor->ndim > MOST_AXES || (tensor->ndim && !tensor->shape))
        return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "%s needs a shape of 0 to %d axes", name, MOST_AXES);
    if (!is_addressable(tensor->shape, tensor->ndim))
        return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "%s has a negative size, or more than 2**48 elements", name);
    return OPWRIGHT_OK;
}

void ow_strides(const DLTensor *tensor, int64_t *strides) {
    int64_t dense = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; dense *= tensor->shape[axis--])
        strides[axis] = tensor->strides ? tensor->strides[axis] : dense;
}

static bool has_form(const Argument *given, const Form *form) {
    if (form->kind == CONST) return given->kind == ABSENT || (given->kind == CONST && !strcmp(given->text, form->text));
    return given->kind == form->kind && (form->kind != TENSOR || !memcmp(&given->tensor->dtype, &form->dtype, 4));
}

static int find_variant(Call *call) {
    const Op *op = call->op;
    for (call->variant = op->variants; call->variant < op->variants + op->variant_count; call->variant++) {
        int at = 0;
        while (at < op->parameter_count && has_form(&call->arguments[at], &call->variant->forms[at])) at++;
        if (at == op->parameter_count) return OPWRIGHT_OK;
    }
    ow_fail(op, 0, "it was exported only for ");
    for (int at = 0; at < op->variant_count; at++) SAY("%s(%s)", at ? " and " : "", op->variants[at].description);
    return with_arguments(call, OPWRIGHT_UNSUPPORTED);
}

static int misfit(const Call *call) {
    const char *signature = call->op->signature;
    return with_arguments(call, ow_fail(call->op, OPWRIGHT_BAD_ARGUMENT, "the shapes do not fit `%s`", signature));
}

// An input as plans see it. Its strides are those of the batch, with 0 where it broadcasts, and then its own axes'.
typedef struct { const DLTensor *tensor; const Parameter *parameter; int64_t batch[MOST_AXES], own[MOST_AXES]; } Input;

static int broadcast(Call *call, Input *inputs, int count) {
    call->rank = 0;
    for (Input *each = inputs; each < inputs + count; each++) {
        int rank = each->tensor->ndim - each->parameter->axes;
        if (rank < 0 || (rank && !each->parameter->batched)) return misfit(call);
        if (rank > call->rank) call->rank = rank;
        ow_strides(each->tensor, each->own);
    }
    for (int axis = 0; axis < call->rank; axis++) {
        int64_t whole = 1, written = -1;
        for (Input *each = inputs; each < inputs + count; each++) {
            int own = axis - call->rank + each->tensor->ndim - each->parameter->axes;
            int64_t size = own < 0 ? 1 : each->tensor->shape[own];
            if (size != 1 && whole != 1 && size != whole) return misfit(call);
            if (size != 1) whole = size;
            if (each->parameter->mutated && size == 1) written = 1;
            each->batch[axis] = size == 1 ? 0 : each->own[own];
        }
        if (written == 1 && whole != 1)
            return with_arguments(call, ow_fail(call->op, OPWRIGHT_BAD_ARGUMENT, "a mutated tensor cannot broadcast"));
        call->batch[axis] = whole;
    }
    return is_addressable(call->batch, call->rank) ? OPWRIGHT_OK : misfit(call);
}

// Drops the batch axes of size 1, and joins those that every input steps through as one. Returns how many are left.
static int collapse(const Call *call, Input *inputs, int count, int64_t *sizes) {
    int rank = 0;
    for (int axis = 0; axis < call->rank; axis++) {
        int64_t size = call->batch[axis];
        if (size == 0) {  // no input may pass for one that broadcasts, and so has elements
            for (int at = 0; at < count; at++) inputs[at].batch[0] = inputs[at].parameter->batched;
            return sizes[0] = 0, 1;
        }
        if (size == 1) continue;
        bool joins = rank > 0;
        for (int at = 0; at < count; at++) joins = joins && inputs[at].batch[rank - 1] == inputs[at].batch[axis] * size;
        if (!joins) sizes[rank++] = 1;
        sizes[rank - 1] *= size;
        for (int at = 0; at < count; at++) inputs[at].batch[rank - 1] = inputs[at].batch[axis];
    }
    return rank;
}

static int64_t measure(Call *call, const Input *inputs, int count, const int64_t *sizes, int rank,
                       const int64_t *scalars) {
    const Plan *plan = call->plan;
    DLTensor views[MOST_PARAMETERS];
    int64_t shapes[MOST_PARAMETERS][MOST_AXES], strides[MOST_PARAMETERS][MOST_AXES], device;
    memcpy(&device, &call->machine.device, sizeof device);
    for (int at = 0; at < count; at++) {
        const DLTensor *tensor = inputs[at].tensor;
        int axes = inputs[at].parameter->axes, batch = inputs[at].parameter->batched ? plan->rank : 0;
        for (int axis = 0, from = rank - batch; axis < batch; axis++, from++) {
            bool is_one = from < 0 || plan->ones[at] >> axis & 1;
            strides[at][axis] = from < 0 ? 0 : inputs[at].batch[from];
            shapes[at][axis] = is_one ? 1 : sizes[from];
            if (is_one && strides[at][axis]) return UNFIT;
        }
        for (int axis = 0, from = tensor->ndim - axes; axis < axes; axis++, from++)
            shapes[at][batch + axis] = tensor->shape[from], strides[at][batch + axis] = inputs[at].own[from];
        // Plans refuse a tensor without memory, but its shape is all that a question about shapes needs.
        void *data = tensor->data ?: (void *)256;
        views[at] = (DLTensor){data,       call->machine.device, batch + axes,       tensor->dtype,
                               shapes[at], strides[at],          tensor->byte_offset};
    }
    return plan->measure(views, scalars, device, call->machine.units, true, call->frame);
}

static int find_plan(Call *call, Input *inputs, int count, const int64_t *scalars) {
    const Op *op = call->op;
    const Variant *variant = call->variant;
    int64_t sizes[MOST_AXES];
    int rank = collapse(call, inputs, count, sizes), least_level = 0, most_rank = -1;
    for (call->plan = variant->plans; call->plan < variant->plans + variant->plan_count; call->plan++) {
        if (call->plan->device_type != (int)call->machine.device.device_type) continue;
        if ((least_level = call->plan->level) > call->machine.level) continue;
        if (call->plan->rank > most_rank) most_rank = call->plan->rank;
        int64_t found = rank > call->plan->rank ? UNFIT : measure(call, inputs, count, sizes, rank, scalars);
        if (found == 0) return OPWRIGHT_OK;
        if (found != UNFIT) return ow_fail(op, OPWRIGHT_NO_MEMORY, "these sizes need too much working memory");
    }
    bool on_cpu = call->machine.device.device_type == kDLCPU;
    if (!least_level) return ow_fail(op, OPWRIGHT_UNSUPPORTED, "it was not exported for %s", on_cpu ? "a CPU" : "CUDA");
    if (most_rank < 0) {
        const char *needed = !on_cpu ? "a newer GPU" : least_level == 4 ? "a CPU with AVX-512" : "a CPU with AVX2";
        return ow_fail(op, OPWRIGHT_UNSUPPORTED, "it needs %s; export it with a --target for this machine", needed);
    }
    if (rank <= most_rank) return misfit(call);
    ow_fail(op, 0, "%d batch axes differ in their strides or broadcasting, and it takes up to %d", rank, most_rank);
    return with_arguments(call, OPWRIGHT_UNSUPPORTED);
}

int ow_prepare(Call *call, const Op *op, const Argument *arguments, Machine machine) {
    call->op = op, call->arguments = arguments, call->machine = machine;
    if (machine.units < 1)
        return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "OPWRIGHT_NUM_THREADS must be from 1 to %d", MOST_THREADS);
    Input inputs[MOST_PARAMETERS];
    int64_t scalars[MOST_PARAMETERS];
    int count = 0, scalar_count = 0, code;
    for (int at = 0; at < op->parameter_count; at++) {
        const Parameter *parameter = &op->parameters[at];
        const DLTensor *tensor = arguments[at].tensor;
        if (arguments[at].kind == TENSOR) {
            if ((code = ow_check_tensor(op, parameter->name, tensor))) return code;
            int bytes = tensor->dtype.bits / (tensor->dtype.code == kDLComplex ? 16 : 8);
            if (bytes && ((uintptr_t)tensor->data + tensor->byte_offset) % bytes)
                return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "%s is not aligned to %d bytes", parameter->name, bytes);
            inputs[count].tensor = tensor, inputs[count++].parameter = parameter;
        } else if (arguments[at].kind != ABSENT && arguments[at].kind != CONST) {
            scalars[scalar_count++] = arguments[at].word;
        }
    }
    if ((code = find_variant(call) ?: broadcast(call, inputs, count) ?: find_plan(call, inputs, count, scalars)))
        return code;
    int words = 1;
    for (int at = 0; at < op->output_count; at++) {
        words += call->plan->rank + call->variant->results[at].axes;
        if (call->rank + call->variant->results[at].axes > MOST_AXES)
            return ow_fail(op, OPWRIGHT_BAD_ARGUMENT, "an output would have more than %d axes", MOST_AXES);
    }
    call->scratch_bytes = call->plan->has_scratch ? call->frame[words] : 0;
    return OPWRIGHT_OK;
}

// Results

void ow_describe(const Call *call, int output, DLTensor *described) {
    const Result *results = call->variant->results;
    const int64_t *sizes = call->frame + 1 + call->plan->rank;
    for (int at = 0; at < output; at++) sizes += results[at].axes + call->plan->rank;
    described->dtype = results[output].dtype, described->device = call->machine.device;
    described->ndim = call->rank + results[output].axes;
    for (int axis = 0; axis < described->ndim; axis++)
        described->shape[axis] = axis < call->rank ? call->batch[axis] : sizes[axis - call->rank];
}

void ow_place(Call *call, void *words, void *scratch) {
    DLTensor *next = call->written + call->op->output_count;
    for (int at = 1; at <= call->variant->count_count; at++) *next++ = (DLTensor){words, .byte_offset = 16 * at};
    *next = (DLTensor){scratch};
}

int ow_run_on_cpu(Call *call, Launcher launcher, void *context) {
    void *scratch = NULL;
    if (call->scratch_bytes && posix_memalign(&scratch, 256, call->scratch_bytes))
        return ow_fail(call->op, OPWRIGHT_NO_MEMORY, "cannot allocate %ld bytes of working memory",
                       call->scratch_bytes);
    ow_place(call, call->words, scratch);
    launcher.kernels = call->plan->kernels;
    call->words[0] = call->plan->run(call->frame, call->written, &launcher, context);
    free(scratch);
    return call->words[0] < 0 ? ow_fail(call->op, OPWRIGHT_NO_MEMORY, "the thread pool refused a job") : OPWRIGHT_OK;
}

int ow_finish(const Call *call, DLTensor *const *outputs) {
    if (call->words[0]) return ow_fail(call->op, OPWRIGHT_CHECK_FAILED, "%s", call->plan->sites[call->words[0] - 1]);
    for (int at = 0; at < call->variant->count_count; at++)
        outputs[call->variant->counts[at].output]->shape[call->variant->counts[at].axis] = call->words[2 + 2 * at];
    return OPWRIGHT_OK;
}

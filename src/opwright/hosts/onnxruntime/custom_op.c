// Serves the nodes that __init__.py describes. ONNX Runtime's C API is a table that only grows, so positions suffice.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

extern const char *const ow_names[], *const ow_domains[], *const ow_fingerprints[], *const ow_spellings[];
enum { FINGERPRINT, EXACT };
enum { API_VERSION = 17, OP_VERSION = 16, FAIL = 1, INVALID_ARGUMENT = 2, REQUIRED = 0, OPTIONAL, VARIADIC };

typedef struct Status *Status;  // NULL for success
#define FUNCTIONS(X) \
    X(0, CreateStatus, int, const char *) \
    X(26, CreateCustomOpDomain, const char *, void **) \
    X(27, CustomOpDomain_Add, void *, const void *) \
    X(28, AddCustomOpDomain, void *, void *) \
    X(51, GetTensorMutableData, const void *, void **) \
    X(60, GetTensorElementType, const void *, int *) \
    X(61, GetDimensionsCount, const void *, size_t *) \
    X(62, GetDimensions, const void *, int64_t *, size_t) \
    X(65, GetTensorTypeAndShape, const void *, void **) \
    X(85, KernelInfoGetAttribute_float, const void *, const char *, float *) \
    X(86, KernelInfoGetAttribute_int64, const void *, const char *, int64_t *) \
    X(87, KernelInfoGetAttribute_string, const void *, const char *, char *, size_t *) \
    X(88, KernelContext_GetInputCount, const void *, size_t *) \
    X(89, KernelContext_GetOutputCount, const void *, size_t *) \
    X(90, KernelContext_GetInput, const void *, size_t, const void **) \
    X(91, KernelContext_GetOutput, void *, size_t, const int64_t *, size_t, void **) \
    X(93, ReleaseStatus, Status) \
    X(99, ReleaseTensorTypeAndShapeInfo, void *) \
    X(274, KernelContext_ParallelFor, const void *, void (*)(void *, size_t), size_t, size_t, void *)
#define DECLARE(position, name, ...) static Status (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

typedef struct Custom Custom;
typedef struct { const Op *op; Argument arguments[MOST_PARAMETERS]; } Node;
struct Custom {  // an OrtCustomOp, and then our own fields
    uint32_t version;
    void *create_v1;
    const char *(*name)(const Custom *), *provider;
    int (*input_type)(const Custom *, size_t);
    size_t (*input_count)(const Custom *);
    int (*output_type)(const Custom *, size_t);
    size_t (*output_count)(const Custom *);
    void *compute_v1, (*destroy)(Node *);
    int (*input_use)(const Custom *, size_t), (*output_use)(const Custom *, size_t), (*memory)(const Custom *, size_t);
    int (*least_inputs)(const Custom *), (*inputs_alike)(const Custom *);
    int (*least_outputs)(const Custom *), (*outputs_alike)(const Custom *);
    Status (*create)(const Custom *, const void *api, const void *info, Node **), (*compute)(Node *, void *context);
    void *later[8];
    const Op *op;
};

static const DLDataType DTYPES[] = {  // by ONNX's numbers
    [1] = {kDLFloat, 32, 1}, {kDLUInt, 8, 1}, {kDLInt, 8, 1}, {kDLUInt, 16, 1}, {kDLInt, 16, 1}, {kDLInt, 32, 1},
    {kDLInt, 64, 1}, [9] = {kDLBool, 8, 1}, {kDLFloat, 16, 1}, {kDLFloat, 64, 1}, {kDLUInt, 32, 1}, {kDLUInt, 64, 1},
    [16] = {kDLBfloat, 16, 1}, {10, 8, 1}, [19] = {12, 8, 1},
};

static int onnx_type(DLDataType dtype) {
    int type = sizeof DTYPES / sizeof *DTYPES - 1;
    while (type && memcmp(&DTYPES[type], &dtype, sizeof dtype)) type--;
    return type;
}

static Status status_of(int code) {
    return code ? CreateStatus(code == OPWRIGHT_NO_MEMORY ? FAIL : INVALID_ARGUMENT, ow_message) : NULL;
}
#define REFUSE(op, ...) status_of(ow_fail(op, OPWRIGHT_BAD_ARGUMENT, __VA_ARGS__))

static bool succeeds(Status status) {
    if (status) ReleaseStatus(status);
    return !status;
}

// Attributes

static Argument real(double value) { return (Argument){FLOAT, (union { double real; int64_t word; }){value}.word}; }

static Argument converted(Argument number, enum Kind wanted) {
    if (number.kind != INT) return number;
    return wanted == FLOAT ? real(number.word) : wanted == BOOL ? (Argument){BOOL, !!number.word} : number;
}

static char *text_attribute(const void *info, const char *name) {
    size_t size = 0;
    char *text = succeeds(KernelInfoGetAttribute_string(info, name, NULL, &size)) ? calloc(size + 1, 1) : NULL;
    if (text) succeeds(KernelInfoGetAttribute_string(info, name, text, &size));
    return text;
}

static Argument attribute(const void *info, const Parameter *parameter) {
    char *text = text_attribute(info, parameter->name), name[strlen(parameter->name) + 32];
    union { int64_t word; double real; } exact;
    float rounded;
    if (text) return (Argument){CONST, .text = text};
    if (succeeds(KernelInfoGetAttribute_int64(info, parameter->name, &exact.word))) {
        if (parameter->kind == CONST && asprintf(&text, "%ld", exact.word) > 0) return (Argument){CONST, .text = text};
        return converted((Argument){INT, exact.word}, parameter->kind);
    }
    if (!succeeds(KernelInfoGetAttribute_float(info, parameter->name, &rounded))) return parameter->fallback;
    snprintf(name, sizeof name, "%s%s", parameter->name, ow_spellings[EXACT]);
    bool agrees = succeeds(KernelInfoGetAttribute_int64(info, name, &exact.word)) && (float)exact.real == rounded;
    return real(agrees ? exact.real : rounded);  // they differ if someone has edited the plain one
}

static void destroy(Node *node) {
    for (int at = 0; at < node->op->parameter_count; at++)
        if (node->arguments[at].text != node->op->parameters[at].fallback.text) free((char *)node->arguments[at].text);
    free(node);
}

static Status create(const Custom *custom, const void *api, const void *info, Node **made) {
    const Op *op = custom->op;
    char *fingerprint = text_attribute(info, ow_spellings[FINGERPRINT]);
    bool differs = fingerprint && strcmp(fingerprint, ow_fingerprints[op - ow_ops]);
    free(fingerprint);
    if (differs) return REFUSE(op, "the model and the library have different versions of this op; export both again");
    if (!(*made = calloc(1, sizeof(Node)))) return status_of(ow_fail(op, OPWRIGHT_NO_MEMORY, "out of memory"));
    (*made)->op = op;
    for (int at = 0; at < op->parameter_count; at++) (*made)->arguments[at] = attribute(info, &op->parameters[at]);
    return NULL;
}

// Tensors

static Status view(const Op *op, const void *value, DLTensor *tensor) {
    void *info = NULL;
    size_t rank = 0;
    int type = 0;
    Status status = GetTensorTypeAndShape(value, &info) ?: GetTensorElementType(info, &type) ?: GetDimensionsCount(info, &rank);
    if (!status && (rank > MOST_AXES || (size_t)type >= sizeof DTYPES / sizeof *DTYPES || !DTYPES[type].bits))
        status = REFUSE(op, "a tensor of ONNX type %d with %zu axes is not supported", type, rank);
    status = status ?: GetDimensions(info, tensor->shape, rank) ?: GetTensorMutableData(value, &tensor->data);
    if (info) ReleaseTensorTypeAndShapeInfo(info);
    if (!status) tensor->ndim = rank, tensor->dtype = DTYPES[type], tensor->device = ow_cpu().device;
    return status;
}

static Status read_number(const Op *op, const Parameter *parameter, const DLTensor *tensor, Argument *number) {
    int type = onnx_type(tensor->dtype);
    for (int axis = 0; axis < tensor->ndim; axis++) type *= tensor->shape[axis] == 1;
    if (type == 1 || type == 11) *number = real(type == 1 ? *(float *)tensor->data : *(double *)tensor->data);
    else if (type == 7) *number = converted((Argument){INT, *(int64_t *)tensor->data}, parameter->kind);
    else if (type == 9) *number = (Argument){BOOL, !!*(char *)tensor->data};
    else return REFUSE(op, "the input for %s must be one bool, int64, float32 or float64", parameter->name);
    return NULL;
}

static Status read_inputs(const Op *op, void *context, Argument *arguments, DLTensor *tensors) {
    size_t next = 0, count = 0;
    Status status = KernelContext_GetInputCount(context, &count);
    for (int round = 0; round < 3; round++)  // tensors, scalars, and numbers that stand for tensors
        for (int at = 0; at < op->parameter_count && !status; at++) {
            const Parameter *parameter = &op->parameters[at];
            const void *value = NULL;
            if (parameter->kind == CONST || (parameter->kind == TENSOR) == (round == 1) || next >= count) continue;
            if ((status = KernelContext_GetInput(context, next++, &value)) || !value) continue;
            arguments[at] = (Argument){TENSOR, .tensor = &tensors[at]};
            status = view(op, value, &tensors[at])
                         ?: round ? read_number(op, parameter, &tensors[at], &arguments[at])
                                  : NULL;
        }
    return status;
}

static Status make_output(const Op *op, void *context, int at, DLTensor *tensor) {
    void *value = NULL;
    int wanted = onnx_type(tensor->dtype);
    Status status = KernelContext_GetOutput(context, at, tensor->shape, tensor->ndim, &value);
    status = status ?: value ? view(op, value, tensor) : REFUSE(op, "output %d has no name", at);
    if (status || onnx_type(tensor->dtype) == wanted) return status;
    return REFUSE(op, "output %d is of ONNX type %d, but the model says %d", at, wanted, onnx_type(tensor->dtype));
}

// Packs the corner of `from` that has the shape. Returns the end of what it wrote.
static char *pack(char *to, const char *from, const int64_t *shape, const int64_t *strides, int rank, size_t bytes) {
    if (rank == 1 || (rank == 2 && shape[1] == strides[0]) || rank == 0) {
        size_t size = bytes * (rank ? shape[0] * strides[0] : 1);
        return (size ? (char *)memcpy(to, from, size) : to) + size;
    }
    for (int64_t at = 0; at < shape[0]; at++)
        to = pack(to, from + at * strides[0] * bytes, shape + 1, strides + 1, rank - 1, bytes);
    return to;
}

// Running

typedef struct { Kernel *kernel; const int64_t *args; int64_t groups; } Job;
static void run_group(void *data, size_t group) { Job *job = data; job->kernel(job->args, group, job->groups); }

static int32_t launch(const Launcher *launcher, void *kernel, const int64_t *args, int64_t count, int64_t groups,
                      int64_t threads, int64_t shared, void *context) {
    return !succeeds(KernelContext_ParallelFor(context, run_group, groups, 0, &(Job){kernel, args, groups}));
}

// An output is allocated with its final shape. So where that depends on the data, the kernels write elsewhere first.
static Status run(Call *call, void *context) {
    const Op *op = call->op;
    int64_t shapes[MOST_WRITTEN][MOST_AXES], strides[MOST_WRITTEN][MOST_AXES];
    DLTensor *outputs[MOST_WRITTEN];
    void *staged[MOST_WRITTEN] = {NULL};
    Status status = NULL;
    for (int at = 0; at < op->output_count && !status; at++) {
        DLTensor *output = outputs[at] = &call->written[at];
        *output = (DLTensor){.shape = shapes[at]};
        ow_describe(call, at, output);
        ow_strides(output, strides[at]);
        size_t bytes = output->dtype.bits / 8 * (output->ndim ? shapes[at][0] * strides[at][0] : 1);
        if (!call->variant->count_count) status = make_output(op, context, at, output);
        if (status || (!call->variant->count_count && (uintptr_t)output->data % 16 == 0)) continue;
        if (!(output->data = staged[at] = malloc(bytes + 16)))  // also for an output that the user has bound unaligned
            status = status_of(ow_fail(op, OPWRIGHT_NO_MEMORY, "cannot allocate %zu bytes for an output", bytes));
    }
    status = status ?: status_of(ow_run_on_cpu(call, (Launcher){launch}, context) ?: ow_finish(call, outputs));
    for (int at = 0; at < op->output_count; at++) {
        if (staged[at] && !(status = status ?: make_output(op, context, at, outputs[at])))
            pack(outputs[at]->data, staged[at], shapes[at], strides[at], outputs[at]->ndim,
                 outputs[at]->dtype.bits / 8);
        free(staged[at]);
    }
    return status;
}

static Status compute(Node *node, void *context) {
    const Op *op = node->op;
    Node given = *node;
    int64_t shapes[MOST_PARAMETERS][MOST_AXES];
    DLTensor tensors[MOST_PARAMETERS];
    for (int at = 0; at < op->parameter_count; at++) tensors[at] = (DLTensor){.shape = shapes[at]};
    size_t count = 0;
    Status status = read_inputs(op, context, given.arguments, tensors) ?: KernelContext_GetOutputCount(context, &count);
    if (!status && count != (size_t)op->output_count)
        return REFUSE(op, "it has %d output(s), not %zu", op->output_count, count);
    Call call;
    return status ?: status_of(ow_prepare(&call, op, given.arguments, ow_cpu())) ?: run(&call, context);
}

// The schema. Inputs have any type. Where the outputs' types depend on those, the model must state them.

static bool has_fixed_types(const Op *op) {
    bool same = true;
    for (const Variant *each = op->variants; each < op->variants + op->variant_count; each++)
        for (int at = 0; at < op->output_count; at++)
            same &= onnx_type(each->results[at].dtype) == onnx_type(op->variants->results[at].dtype);
    return same;
}

static const char *name(const Custom *custom) { return ow_names[custom->op - ow_ops]; }
static const char *cpu_provider(const Custom *custom) { return "CPUExecutionProvider"; }
static int zero_at(const Custom *custom, size_t at) { return 0; }
static int zero(const Custom *custom) { return 0; }
static int one(const Custom *custom) { return 1; }
static int optional(const Custom *custom, size_t at) { return OPTIONAL; }
static size_t input_count(const Custom *custom) {
    size_t count = 0;
    for (int at = 0; at < custom->op->parameter_count; at++)
        count += (custom->op->parameters[at].kind != CONST) + (custom->op->parameters[at].kind == TENSOR);
    return count;
}
static size_t output_count(const Custom *custom) { return has_fixed_types(custom->op) ? custom->op->output_count : 1; }
static int output_use(const Custom *custom, size_t at) { return has_fixed_types(custom->op) ? REQUIRED : VARIADIC; }
static int output_type(const Custom *custom, size_t at) {
    return has_fixed_types(custom->op) ? onnx_type(custom->op->variants->results[at].dtype) : 0;
}

static Status add_domain(void *options, int at, void **domain, Custom *custom) {
    if (*domain) return AddCustomOpDomain(options, *domain);
    *custom = (Custom){OP_VERSION, NULL, name, (void *)cpu_provider, zero_at, input_count, output_type, output_count,
                       NULL, destroy, optional, output_use, zero_at, zero, zero, one, zero, create, compute,
                       .op = &ow_ops[at]};
    return CreateCustomOpDomain(ow_domains[at], domain) ?: CustomOpDomain_Add(*domain, custom)
        ?: AddCustomOpDomain(options, *domain);
}

Status RegisterCustomOps(void *options, void *const *(*const *get_api)(uint32_t version)) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *domains[OP_COUNT];  // sessions share them, so they are never freed
    static Custom customs[OP_COUNT];
    void *const *api = (*get_api)(API_VERSION);
    if (!api)
        return ((__typeof__(CreateStatus))(*get_api)(1)[0])(FAIL, "this library needs ONNX Runtime 1.17 or later");
    Status status = NULL;
    pthread_mutex_lock(&lock);
#define FIND(position, name, ...) if (!name) name = api[position];
    FUNCTIONS(FIND)
    for (int at = 0; at < OP_COUNT; at++) status = status ?: add_domain(options, at, &domains[at], &customs[at]);
    pthread_mutex_unlock(&lock);
    return status;
}

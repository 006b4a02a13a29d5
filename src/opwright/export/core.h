// What the parts of an exported library share. tables.py writes the tables, and defines the MOST_ limits.
#include <stddef.h>

#include "common.h"

enum { MOST_AXES = 64 };
enum Kind { ABSENT, TENSOR, BOOL, INT, FLOAT, CONST };

typedef struct { enum Kind kind; int64_t word; const char *text; const DLTensor *tensor; } Argument;
typedef struct { const char *name; enum Kind kind; int axes; bool batched, mutated; Argument fallback; } Parameter;
typedef struct { enum Kind kind; DLDataType dtype; const char *text; } Form;  // of an argument
typedef struct { DLDataType dtype; int axes; } Result;
typedef struct { int output, axis; } Count;  // a size that depends on the data

typedef void Kernel(const int64_t *args, int64_t group, int64_t groups);
typedef struct Launcher {  // call/entry.py describes the first four fields, and a plan's two functions
    int32_t (*launch)(const struct Launcher *, void *kernel, const int64_t *args, int64_t count, int64_t groups,
                      int64_t threads, int64_t shared_bytes, void *stream);
    int64_t *status, site_base;
    void **kernels;
    int device;
} Launcher;

typedef struct {
    int device_type, level;  // the x86-64 level, or the compute capability, that it needs
    int rank;                // of its batch
    const uint64_t *ones;    // for each input, a bit for each batch axis along which it broadcasts
    int64_t (*measure)(const DLTensor *, const int64_t *, int64_t device, int64_t units, int64_t separate, int64_t *);
    int64_t (*run)(const int64_t *frame, const DLTensor *outputs, const Launcher *, void *stream);
    bool has_scratch;
    const char *const *sites, *const *names;  // each list ends with NULL
    void **kernels;                           // on a GPU, filled in by the first call
    const char *ptx;
} Plan;

typedef struct {
    const char *description;
    const Form *forms;
    const Result *results;
    int count_count, plan_count;
    const Count *counts;
    const Plan *plans;  // the most particular first
} Variant;

typedef struct {
    const char *name, *signature;
    int parameter_count, output_count, variant_count;
    const Parameter *parameters;
    const Variant *variants;
} Op;

typedef struct { DLDevice device; int level; int64_t units; } Machine;

typedef struct {
    const Op *op;
    const Argument *arguments;
    const Variant *variant;
    const Plan *plan;
    Machine machine;
    int rank;
    int64_t batch[MOST_AXES], frame[MOST_FRAME], scratch_bytes;
    // The kernels' side: outputs, then counts, then scratch. A count has 16 bytes, as the status word before them has.
    DLTensor written[MOST_WRITTEN];
    _Alignas(16) int64_t words[2 * MOST_WRITTEN];
} Call;

extern const Op ow_ops[];
extern _Thread_local char ow_message[];

int ow_fail(const Op *op, int code, const char *format, ...) __attribute__((format(printf, 3, 4)));
void ow_say_tensor(const DLTensor *tensor);  // adds its dtype and shape to the message
Machine ow_cpu(void);
int ow_check_tensor(const Op *op, const char *name, const DLTensor *tensor);
void ow_strides(const DLTensor *tensor, int64_t *strides);

int ow_prepare(Call *call, const Op *op, const Argument *arguments, Machine machine);
void ow_describe(const Call *call, int output, DLTensor *described);  // its `shape` must have room for MOST_AXES
void ow_place(Call *call, void *words, void *scratch);                // once `written` has the outputs
int ow_run_on_cpu(Call *call, Launcher launcher, void *context);
int ow_finish(const Call *call, DLTensor *const *outputs);  // reports a failed check, or sets the true sizes

int ow_find_gpu(const Op *op, DLDevice device, Machine *found);
int ow_run_on_gpu(Call *call, void *stream);
int ow_call(const Op *op, const Argument *arguments, DLTensor *const *outputs, bool runs, void *stream);

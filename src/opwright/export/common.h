#ifndef OPWRIGHT_COMMON_H_
#define OPWRIGHT_COMMON_H_
#include <stdbool.h>
#include <stdint.h>

#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif
#ifndef DLPACK_DLPACK_H_ /* DLPack's layout. To use a dlpack.h from another place, include that first. */
enum { kDLCPU = 1, kDLCUDA = 2 };
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 };
typedef struct { int32_t device_type, device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape, *strides; /* strides are in elements, or NULL for row-major order */
    uint64_t byte_offset;
} DLTensor;
#endif

enum {
    OPWRIGHT_OK = 0,
    OPWRIGHT_BAD_ARGUMENT = 1, /* nothing has been written */
    OPWRIGHT_UNSUPPORTED = 2,  /* the library has no code for these types or this machine */
    OPWRIGHT_CHECK_FAILED = 3, /* a bad index or a false assert in the op */
    OPWRIGHT_NO_MEMORY = 4,
    OPWRIGHT_CUDA_ERROR = 5
};
#endif

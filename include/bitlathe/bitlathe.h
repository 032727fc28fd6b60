/* The C interface. A function that can fail returns 0, or else nonzero and leaves a message for bl_last_error. */
#pragma once

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C. */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { BL_INT8 = 1, BL_UINT8 = 2, BL_INT32 = 5, BL_FLOAT16 = 9, BL_BFLOAT16 = 10, BL_FLOAT32 = 11 } bl_dtype;

typedef struct {
  void* data;
  int32_t dtype; /* a bl_dtype */
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* in elements; NULL means row-major */
  const char* device;     /* "cpu", "cuda:N" or "hip:N"; NULL means "cpu" */
} bl_array;

typedef struct bl_weight bl_weight;

/* A group size of 0 means the format's own, or else one group a row. Arrays on a GPU must be ready on its default
 * stream. */
int bl_quantize(const bl_array* a, const char* format, int64_t group_size, bl_weight** weight);

/* `scales` and `zeros` may be NULL. */
int bl_weight_from_codes(const bl_array* codes, const char* format, const bl_array* scales, const bl_array* zeros,
                         int64_t group_size, bl_weight** weight);

int bl_weight_to(const bl_weight* weight, const char* device, bl_weight** moved);
void bl_weight_free(bl_weight* weight);

/* out = x @ weight.T + bias. `bias`, `activations` (such as "int8") and `stream` may be NULL. */
int bl_matmul(const bl_array* x, const bl_weight* weight, const bl_array* bias, const bl_array* out,
              const char* activations, void* stream);

/* From now on the bundle's kernels are used. `trusted_key`, the path of a public key that must have signed it, may be
 * NULL. */
int bl_load_bundle(const char* path, const char* trusted_key);

/* The message of this thread's last failure. */
const char* bl_last_error(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

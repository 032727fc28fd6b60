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

typedef struct bl_llm bl_llm;
typedef struct bl_generation bl_generation;

/* As in llm.hpp. Each may be 0 or NULL. */
typedef struct {
  const char* device;
  const char* weights;
  int64_t context;
  int64_t cache_limit;
  const char* const* ignore; /* ends with NULL */
  const char* draft;
  const char* kv_cache;
  int64_t memory_limit;
  int32_t batch_invariant;
} bl_llm_options;

/* `options` may be NULL. */
int bl_llm_load(const char* path, const bl_llm_options* options, bl_llm** llm);
void bl_llm_free(bl_llm* llm);
int64_t bl_llm_vocabulary(const bl_llm* llm);

/* `logits` gets count * vocabulary floats. */
int bl_llm_logits(const bl_llm* llm, const int32_t* tokens, int64_t count, float* logits);

/* From `temperature` on, a negative number leaves that setting to the checkpoint, or the seed to chance. */
typedef struct {
  int64_t max_tokens;
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
  double repetition_penalty;
  int64_t seed;
  int32_t ignore_eos;
  const int32_t* stop_tokens; /* beside the model's own */
  int64_t stop_count;
} bl_generate_options;

#define BL_GENERATE_DEFAULTS {256, -1, -1, -1, -1, -1, -1, 0, 0, 0}

typedef enum { BL_NOT_FINISHED = 0, BL_FINISHED_BY_STOP = 1, BL_FINISHED_BY_LENGTH = 2 } bl_finish_reason;

/* Starts to continue the prompt. Generations that are under way at once are batched. `options` may be NULL. */
int bl_llm_generate(const bl_llm* llm, const int32_t* prompt, int64_t count, const bl_generate_options* options,
                    bl_generation** generation);

/* Waits for the next token. Once there is none, `token` becomes -1, and `reason`, which may be NULL, says why. */
int bl_generation_next(bl_generation* generation, int32_t* token, bl_finish_reason* reason);

/* Cancels it, if it has not finished. */
void bl_generation_free(bl_generation* generation);

/* The message of this thread's last failure. */
const char* bl_last_error(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

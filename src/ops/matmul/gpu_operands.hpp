// What the GPU's matmul and its mixture of experts share.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ops/matmul/gpu_plan.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

enum class GpuStage : std::uint8_t { gather, quantize, multiply, add_terms, sort_pairs, multiply_routed, combine };

// For the numbers of a weight's kernels.
inline constexpr DType absent = DType::boolean;

inline std::optional<DType> dtype_of(const std::optional<ArrayView>& array) {
  return array ? std::optional(array->dtype) : std::nullopt;
}

// Whether a matrix has separate rows of whole, aligned 16-byte chunks.
bool is_chunked(const ArrayView& matrix);

bool fits_float16(const Format& format);

// Tensor cores take 16-bit floats. Any other x becomes bfloat16 terms that add up to it, as does a float16 x beside
// weights that only a bfloat16 can reach.
int terms_of_x(const Format& format, DType x);

// Beside an x in terms, values that a bfloat16 would round are cut into terms too.
int terms_of_weights(const Format& format);

// A copy of x's matrices: [tokens * terms, packed columns].
Array staged(const PackedWeight& weight, std::span<const ArrayView> xs, int terms, Stream stream);

GpuProblem gpu_problem(const PackedWeight& weight, std::int64_t tokens, DType x, DType y, bool batch_invariant);

}  // namespace bitlathe

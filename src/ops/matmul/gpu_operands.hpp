// What the GPU's matmul and its mixture of experts share.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ops/matmul/matmul.hpp"

namespace bitlathe {

// Whether a matrix has separate rows of whole, aligned 16-byte chunks.
bool is_chunked(const ArrayView& matrix);

bool fits_float16(const Format& format);

// Tensor cores take 16-bit floats. Any other x becomes bfloat16 terms that add up to it, as does a float16 x beside
// weights that only a bfloat16 can reach.
int terms_of_x(const Format& format, DType x);

// Beside an x in terms, values that a bfloat16 would round are cut into terms too.
int terms_of_weights(const Format& format);

Request gather_request(DType x, DType staged, bool infinity_last);

// A copy of x's matrices: [tokens * terms, packed columns]. kernels/matmul/staging.py explains `infinity_last`.
ArrayView staged(LaunchList& list, const PackedWeight& weight, std::span<const ArrayView> xs, int terms,
                 bool infinity_last = false);

// What else `staged` may need for a weight of the same format that has act-order.
Kernels act_order_kernels(const PackedWeight& weight, DType x);

// `parts` is [terms of w or parts of K, M, terms of x, N].
void add_parts(LaunchList& list, const PackedWeight& weight, const ArrayView& parts, const Epilogue& epilogue);

// What a kernel with a ring takes after its other arguments.
void add_ring_arguments(Launch& launch, const PackedWeight& weight, DType x);

GpuProblem gpu_problem(const PackedWeight& weight, std::int64_t tokens, DType x, DType y, bool batch_invariant);

}  // namespace bitlathe

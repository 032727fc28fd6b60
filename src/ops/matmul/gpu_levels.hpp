// An x of 8 or 4 bits on a GPU: in which form the matmul gets it, and the kernel that brings it there.
#pragma once

#include "ops/matmul/matmul.hpp"

namespace bitlathe {

struct LevelsForm {
  DType dtype;               // a uint8 holds two int4
  bool requantized = false;  // as in GpuOperands
};

// For a call that has `activations`, or an x of 8 bits. So many `tokens` meet one matrix.
LevelsForm levels_form(const MatmulCall& call, std::int64_t tokens);

// Whether 8-bit tensor cores would run, if a 16-bit x of so many tokens were rounded.
bool gains_from_int8(const PackedWeight& weight, std::int64_t tokens);

// The levels [tokens, packed columns], and their scales.
std::pair<ArrayView, ArrayView> quantized(LaunchList& list, const MatmulCall& call, DType dtype);

}  // namespace bitlathe

// How the CPU's kernels read a format's codes. kernels/matmul/cpu/weights.py has the other half.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/types/format.hpp"
#include "compiler/ir/target.hpp"

namespace bitlathe {

enum class CpuDecoder : std::uint8_t { integer, short_table, floating, listed, float16, bfloat16, grid };

// A code's value is (what the decoder gives - bias) * unit.
struct CpuDecoding {
  CpuDecoder decoder = CpuDecoder::integer;
  double bias = 0;
  double unit = 1;

  // For levels, which are bytes that are multiplied with an int8 x.
  int level_bits = 0;
  int centre = 0;                            // taken off each level in the integer sums
  std::array<std::uint8_t, 64> levels = {};  // of each code of a short table, four times over
};

// `finite` says that no code is an infinity or a NaN.
CpuDecoding decoding_to_floats(const Format& format, bool finite);

// Empty if bytes cannot hold the format's values.
std::optional<CpuDecoding> decoding_to_levels(const Format& format);

// The parts in which a target multiplies levels: one, or their upper and their lower four bits.
int digits_of(const Target& target, int level_bits, std::int64_t step);

}  // namespace bitlathe

// How a matmul is spread over a GPU: list the candidates, drop those that do not fit, rank the rest.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/target.hpp"
#include "ops/packing.hpp"

namespace bitlathe {

// The constants of kernels/gpu_matmul.py and kernels/hopper_matmul.py.
struct GpuPlan {
  enum Kernel : std::uint8_t { few_tokens, many_tokens, warpgroups };

  int kernel = few_tokens;
  int tokens = 1;  // for each block
  int warps_n = 1;
  int warps_k = 1;
  int row_tiles = 1;  // for each warp
  int split = 1;      // blocks of a cluster along K
  int stages = 2;
  int resident = 1;  // blocks for each multiprocessor

  bool operator==(const GpuPlan&) const = default;
};

// M is cut into segments that end at the powers of two, and last of all one for any M. A segment has one plan.
int segment_of(std::int64_t m);

// Best first. With `batch_invariant` they all sum in the same order.
std::vector<GpuPlan> gpu_plans(const Packing& packing, std::int64_t rows, int segment, bool batch_invariant,
                               const Target& target, int processors);

}  // namespace bitlathe

// The library's kernels, by what they are compiled for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/gpu_plan.hpp"
#include "ops/packing.hpp"
#include "runtime/request.hpp"

namespace bitlathe {

inline constexpr std::int64_t cpu_block_tokens = 4;

// How kernels know a table's type: its dtype's number, or -1.
std::int32_t table_kind(const Scheme& scheme, Table table);

Request packing_request(std::string name, int bits);
Request read_request(Family family);

Request cpu_prepare_request(DType x, DType prepared, std::int64_t step);
Request cpu_matmul_request(int bits, DType prepared, std::int64_t step, std::int64_t tokens);
Request cpu_narrow_request(DType y);

// All that the CPU can be asked for, so that the build can compile it ahead of time.
std::vector<Request> cpu_requests(const Target& target);

struct GpuOperands {
  DType x;
  std::optional<DType> bias;
  DType y;
  bool chunked_y;  // 16-bit floats, in rows of whole, aligned 16-byte chunks
};

// Whether every scale, times a power of two that brings it into range, is a number of type `x`.
bool has_short_scales(const Scheme& scheme, DType x);

Request gpu_matmul_request(const Scheme& scheme, const Packing& packing, const GpuPlan& plan, const GpuOperands& operands);

}  // namespace bitlathe

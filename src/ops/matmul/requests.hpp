// The library's kernels, by what they are compiled for.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/matmul/gpu_plan.hpp"
#include "runtime/request.hpp"
#include "weights/cpu_decoding.hpp"
#include "weights/scheme_constants.hpp"

namespace bitlathe {

Request read_request(bool on_gpu);

Request cpu_prepare_request(DType x, DType prepared, std::int64_t step);

// How x and the weights meet: as int8 levels in steps of 16 or 32 columns, or as floats.
struct CpuForm {
  DType x = DType::float32;
  std::int64_t step = 16;
  int digits = 1;
  std::int64_t tokens = 4;  // that meet a panel at once; more than this takes AMX's tiles
  bool tabulated = false;   // x is tables of its products with two 2-bit codes, for AVX-512's GEMV

  auto operator<=>(const CpuForm&) const = default;
};

constexpr CpuForm byte_tiles{DType::int8, 32, 1, 16};
constexpr CpuForm bfloat16_tiles{DType::bfloat16, 32, 1, 32};

constexpr CpuForm in_tables{.tabulated = true};

Request cpu_tabulate_request();
Request cpu_gemv_request(const CpuForm& form);
Request cpu_gemm_request(const CpuForm& form);
Request cpu_dense_request();
Request cpu_convert_request(DType source, DType target);
Request add_squares_request();

// All that the CPU's matmuls and weights can ask for.
std::vector<Request> cpu_matmul_requests(const Target& target);

// What a GPU's kernel knows of its epilogue when it is compiled.
struct EpilogueForm {
  DType y = DType::float32;
  std::optional<DType> bias = {};
  std::optional<DType> residual = {};
  std::optional<DType> norm_weight = {};
  std::optional<DType> normed = {};
  bool has_x_scales = false;
  bool has_x_squares = false;
  int activation = 0;
  bool gated = false;

  auto operator<=>(const EpilogueForm&) const = default;
};

struct GpuOperands {
  DType x;
  EpilogueForm epilogue;
  bool chunked_y = false;        // 16-bit floats, in rows of whole, aligned 16-byte chunks
  std::optional<int> term = {};  // which bfloat16 term of the weights' values, if they are cut into terms
  bool batch_invariant = false;
  bool in_precision_of_x = false;  // as in InnerOptions
  bool requantized = false;        // the weights are rounded to int8, as x is
  bool may_gather = false;         // as in GpuProblem

  auto operator<=>(const GpuOperands&) const = default;
};

// Whether `wgmma` takes each scale as one float16.
bool rounds_scales(const Scheme& scheme, const GpuOperands& operands);

lang::Constants constants_of(const EpilogueForm& epilogue);
Request add_parts_request(const EpilogueForm& epilogue);

// `finite` says that no code is an infinity or a NaN.
Request gpu_matmul_request(const Scheme& scheme, const Packing& packing, bool finite, const GpuPlan& plan,
                           const GpuOperands& operands);

// The same for a stack of experts. With `ids`, the kernel reads them itself.
Request gpu_experts_request(const Scheme& scheme, const Packing& packing, bool finite, const GpuPlan& plan,
                            const GpuOperands& operands, std::optional<DType> ids);

Request portable_matmul_request(const Scheme& scheme, const Packing& packing, int tokens, int parts,
                                const EpilogueForm& epilogue);

}  // namespace bitlathe

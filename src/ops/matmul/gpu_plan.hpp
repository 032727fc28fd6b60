// How a matmul is spread over a GPU: list the candidates, drop those that do not fit, rank the rest.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/array.hpp"
#include "compiler/ir/target.hpp"
#include "weights/packing.hpp"

namespace bitlathe {

// The constants of kernels/matmul/cuda/cp_async.py, which has the first two kinds of kernel, of matmul/cuda/tma.py,
// which has the next two, and of matmul/portable/mfma.py. `gemv_gather` is a `gemv_tma` that applies act-order itself.
// `gemm_dense` multiplies weights that were dequantized into the workspace; see gpu_dense.hpp.
struct GpuPlan {
  enum Kernel : std::uint8_t { gemv_cp_async, gemm_cp_async, gemm_wgmma, gemv_tma, gemm_mfma, gemv_gather, gemm_dense };

  int kernel = gemv_cp_async;
  int tokens = 1;  // for each block
  int warps_n = 1;
  int warps_k = 1;
  int row_tiles = 1;  // for each warp
  int split = 1;      // blocks along K
  int stages = 2;
  int resident = 1;  // blocks for each multiprocessor, where the kernel decides that

  int warp_k_tiles = 1;  // tiles along K that a warp takes from each stage

  [[nodiscard]] bool has_ring() const { return kernel == gemm_wgmma || kernel == gemv_tma || kernel == gemv_gather; }
  [[nodiscard]] bool has_split_k_pass() const {
    return kernel == gemm_cp_async && split > 1;
  }  // the others use a cluster
  auto operator<=>(const GpuPlan&) const = default;
};

inline std::string name_of_kernel(int kernel) {
  return std::array{"gemv_cp_async", "gemm_cp_async", "gemm_wgmma", "gemv_tma", "gemm_mfma", "gemv_tma", "gemm_dense"}
      .at(kernel);
}

inline constexpr std::array invariant_splits{4, 2, 1};  // that `wgmma` may have under `batch_invariant`

inline constexpr int float32_terms = 3;  // of bfloat16, which add up to one exactly

// M is cut into segments, each with one plan. Segment s ends at 2^s, but the last has no end.
inline constexpr int last_segment = 12;
int segment_of(std::int64_t m);

// A `wgmma` tile sheds a quarter of its tokens if M leaves them empty.
bool sheds_tokens(std::int64_t m);
GpuPlan fitted(GpuPlan plan, std::int64_t m);

// The M that stands for all which get the same plans.
std::int64_t largest_with_same_plans(std::int64_t m);

// One M for each kernel that calls up to `max_m` can need, the last of them `max_m` unless that is in the last segment.
std::vector<std::int64_t> sizes_with_own_kernels(std::int64_t max_m);

// With one or two tokens and small groups, a lane needs the scales of only a quarter of each tile.
inline bool sums_by_quarters(int tokens, const Packing& packing, bool batch_invariant) {
  return tokens <= 2 && packing.span <= 32 && !batch_invariant;
}

// What a plan has room for if it gathers x, in a few sizes; or else 0.
inline std::int64_t longest_row(const GpuPlan& plan, const Packing& packing) {
  return plan.kernel == GpuPlan::gemv_gather ? round_up(packing.columns(), 4096) : 0;
}

struct GpuProblem {
  const Packing* packing;
  std::int64_t rows;
  int segment;
  const Target* target;
  int processors;
  double bandwidth;             // that reading reaches, in bytes a microsecond
  bool batch_invariant;         // then every plan sums in the same order
  bool may_add_split_k_pass;    // of float32, for another kernel to add up
  bool may_round_weights;       // to the type of x, once they are scaled
  bool heavy;                   // decoding or scaling takes more registers than for a plain integer
  bool shifted;                 // so that `mma` must also sum x
  bool looks_up;                // each code is found in a table
  DType x;                      // as the kernel gets it; a uint8 holds two int4
  bool rounds_scales = false;   // which `wgmma` then applies as cheaply as a plain integer's
  bool requantized = false;     // as in GpuOperands
  bool is_stack = false;        // of experts
  bool may_gather = false;      // x is one token, which `gemv_gather` can read where it lies
  bool follows_others = false;  // kernels of other shapes, whose blocks end at different times

  // Beside `wgmma`, a large table is slow where the best plans have no room for it in shared memory.
  [[nodiscard]] bool looks_up_slowly() const {
    return looks_up && packing->bits > 3 && (size_of(x) == 1 || segment > 7);
  }
  [[nodiscard]] bool by_quarters() const { return sums_by_quarters(1 << segment, *packing, batch_invariant); }
};

// Best first.
std::vector<GpuPlan> gpu_plans(const GpuProblem& problem);

// The same for any GPU, fitted to so many tokens, and led by the one that was `tuned` if that is among them.
std::vector<GpuPlan> ranked_plans(const GpuProblem& problem, std::int64_t tokens, std::optional<GpuPlan> tuned);

// For one token and several jobs in each block, best first. Their rings are short, as nothing fills them ahead of time.
std::vector<GpuPlan> tall_plans(const GpuProblem& problem);

// A `wgmma` plan with fewer tokens, and with the stages that those leave room for.
GpuPlan narrowed(GpuPlan plan, int tokens, const GpuProblem& problem);

// Microseconds, roughly.
double estimated_time(const GpuPlan& plan, const GpuProblem& problem);

// The same for a whole call with a float32 x, whose terms are the problem's rows in each of so many passes.
double estimated_time_in_terms(const GpuPlan& plan, const GpuProblem& problem, std::int64_t tokens, int passes);

// And for one that dequantizes into the workspace, as so many terms.
double estimated_dense_time(const GpuPlan& plan, const GpuProblem& problem, std::int64_t tokens, int weight_terms);

bool has_inbox(const GpuPlan& plan);  // for the parts of a split K
std::int64_t shared_size(const GpuPlan& plan, const GpuProblem& problem);

}  // namespace bitlathe

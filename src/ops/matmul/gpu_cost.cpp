// The cost model. The slowest of a few things sets a plan's pace: memory, the work of the busiest multiprocessor, and
// the chain of one warp's steps. Times are microseconds, fitted to `bitlathe tune --json` on an H100.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/gpu_plan.hpp"

namespace bitlathe {
namespace {

// A maximum that rises a little where two limits come close.
double slowest(std::initializer_list<double> limits, double sharpness) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, sharpness);
  return std::pow(sum, 1 / sharpness);
}

struct Schedule {
  Schedule(const GpuPlan& plan, const GpuProblem& problem)
      : tiles(plan.warps_n * plan.row_tiles), token_tiles(std::ceil(plan.tokens / 8.0)) {
    const Packing& packing = *problem.packing;
    const std::int64_t row_tiles = ceil_div(problem.rows, tile_rows);
    const double tile_size = 4.0 * packing.tile_words;
    const double by_registers = (plan.row_tiles * token_tiles >= 4 ? 16.0 : 32.0) / (plan.warps_n * plan.warps_k);
    const double by_memory =
        std::floor((problem.target->shared_limit + 1024.0) / (shared_size(plan, problem) + 1024.0));
    resident = plan.has_ring() ? plan.resident : std::max(std::min(by_memory, by_registers), 1.0);

    // A cluster lies within one group of multiprocessors, so large ones leave some idle, and double up where they can.
    const bool large = plan.split > 2;
    const double for_clusters = resident > 1 && !plan.has_ring()
                                    ? 0.97 * problem.processors
                                    : std::max(std::floor(0.89 * problem.processors / plan.split), 1.0) * plan.split;
    blocks = std::ceil(row_tiles / tiles) * plan.split * ceil_div(1 << problem.segment, plan.tokens);
    // So do blocks that start as an uneven kernel's end.
    const bool may_crowd = large || (problem.follows_others && plan.kernel == GpuPlan::gemm_wgmma);
    const bool doubled = plan.has_ring() && may_crowd && resident > 1 && 4 * blocks > problem.processors;
    mean_blocks = blocks / (large ? for_clusters : problem.processors);
    most_blocks = std::max(std::ceil(mean_blocks), doubled ? 2.0 : 1.0);
    waves = std::ceil(most_blocks / (plan.kernel == GpuPlan::gemv_tma && !large ? 1 : resident));
    steps = ceil_div(packing.k_tiles, std::int64_t{plan.split} * plan.warps_k * plan.warp_k_tiles);
    step_kib = (tiles * tile_size + 128.0 * size_of(problem.x) * plan.tokens) / 1024;
    memory = row_tiles * packing.k_tiles * tile_size / problem.bandwidth;
  }

  double tiles;  // of rows, in a block
  double token_tiles;
  double resident;
  double blocks;
  double mean_blocks;  // for each multiprocessor
  double most_blocks;
  double waves;
  double steps;
  double step_kib;  // of one tile along K
  double memory;
};

double for_gemv_cp_async(const GpuPlan& plan, const Schedule& s) {
  const double blocks = 0.41 * s.most_blocks + 0.59 * std::max(s.mean_blocks, 1.0);
  const double busiest =
      blocks * s.steps * plan.warps_k * (s.tiles * (0.0168 + 0.0014 * s.token_tiles) + 0.0248 * s.step_kib);
  const double step = 0.317 / (plan.stages - 1) + plan.row_tiles * (0.0901 + 0.0124 * s.token_tiles) +
                      0.00093 * s.step_kib / plan.warps_n;
  const double exchange =
      (plan.split > 1 ? 0.18 : 0) +
      s.waves * (0.459 * std::log2(plan.split) + 0.00078 * plan.warps_k * plan.row_tiles * s.token_tiles);
  // The next kernel finds no room to start in, or only a place for part of its grid.
  const double no_overlap = 2 * s.most_blocks <= s.resident ? 0 : plan.stages > 3 && s.most_blocks > 2 ? 0.5 : 0.2;
  const double uneven = s.most_blocks > 1 && s.waves == 1 && plan.warps_n > 1 ? 0.265 * s.memory : 0;
  return slowest({s.memory, busiest, s.waves * (3.23 + s.steps * step)}, 3) + exchange + no_overlap + uneven;
}

// A block's warps share the fetching of x, and a scheduler with only one of them waits part of the time.
double for_gemm_cp_async(const GpuPlan& plan, const GpuProblem& problem, const Schedule& s) {
  const double warps = std::max(std::ceil(s.blocks / problem.processors) * plan.warps_n / 4, 1.21);  // of a scheduler
  const double step =
      s.token_tiles * (0.0238 + 0.0319 / plan.warps_n) + plan.row_tiles * (0.0771 + 0.0293 * s.token_tiles);
  const auto results = static_cast<double>(problem.rows << problem.segment);
  const double adding = plan.has_split_k_pass() ? 1.44 + 4.68e-6 * plan.split * results : 0;
  return slowest({s.memory, 3.94 + warps * s.steps * step}, 3) + adding;
}

// What a warp spends on a stage.
struct StageCost {
  double fixed;
  double for_tile;
  double for_fragment;

  [[nodiscard]] double of(double tiles, double effort, double fragments) const {
    return fixed + tiles * (effort * for_tile + fragments * for_fragment);
  }
};

// How much longer than a plain integer's a tile takes to decode, for each of these.
struct Effort {
  double looking_up;
  double further_plane;
  double shifts;
  double two_levels;
  double requantizing;

  [[nodiscard]] double of(const GpuPlan& plan, const GpuProblem& problem) const {
    const Packing& packing = *problem.packing;
    const bool is_rounded = plan.kernel == GpuPlan::gemm_wgmma && problem.rounds_scales && !problem.requantized;
    const double for_levels = packing.block_span == packing.span || is_rounded ? 0 : two_levels;
    const int planes = std::popcount(static_cast<unsigned>(packing.bits));
    const bool looks_up = plan.kernel == GpuPlan::gemm_wgmma ? problem.looks_up_slowly() : problem.looks_up;
    return 1 + (looks_up ? looking_up : 0) + (planes - 1) * further_plane + for_levels +
           (problem.shifted && !problem.by_quarters() ? shifts : 0) + (problem.requantized ? requantizing : 0);
  }
};

struct RingCosts {
  StageCost issue;  // of its scheduler's time
  StageCost chain;  // of its own, waits included
  Effort effort;
  double tensor;   // for a fragment
  double refill;   // of a stage, which the other stages hide
  double for_kib;  // from the L2 cache
  double across_warps;
  double across_blocks;
  double for_peer;
  double for_part;  // of one row tile and one token
  double without_inbox;
  double start;
  double large_start;  // more, for a cluster of over two
  double lone_start;   // more, if one block leaves the next kernel no room
  double evening;      // how far a multiprocessor's load is the mean one, and not the largest
  double memory_gap;   // between one kernel's last load and the next one's first
};

constexpr RingCosts with_mma{.issue = {0, 0.0259, 0.0651},
                             .chain = {0, 0.0793, 0},
                             .effort = {0.319, 0.248, 0.00241, 0.494, 0},
                             .tensor = 0,
                             .refill = 0.843,
                             .for_kib = 0.0201,
                             .across_warps = 0.0477,
                             .across_blocks = 0.000954,
                             .for_peer = 0,
                             .for_part = 0.00524,
                             .without_inbox = 0.03,
                             .start = 1.19,
                             .large_start = 0.00128,
                             .lone_start = 0.01,
                             .evening = 0.17,
                             .memory_gap = 0};
constexpr RingCosts with_wgmma{.issue = {0.0389, 0.151, 0.00485},
                               .chain = {0.0552, 0.143, 0.0108},
                               .effort = {1.09, 0.467, 0.107, 0.402, 0.327},
                               .tensor = 0.0191,
                               .refill = 0,
                               .for_kib = 0.00961,
                               .across_warps = 0.584,
                               .across_blocks = 0.257,
                               .for_peer = 0.131,
                               .for_part = 0.00171,
                               .without_inbox = 0.081,
                               .start = 0.973,
                               .large_start = 0.808,
                               .lone_start = 0.479,
                               .evening = 0.192,
                               .memory_gap = 1.83};

// `mma` scales each fragment, so there those take the more effort too.
double with_ring(const GpuPlan& plan, const GpuProblem& problem, const Schedule& s) {
  const bool is_gemv = plan.kernel != GpuPlan::gemm_wgmma;
  const RingCosts& costs = is_gemv ? with_mma : with_wgmma;
  const double effort = costs.effort.of(plan, problem);
  const double fragments = s.token_tiles * (is_gemv ? effort : 1);
  const double width = size_of(problem.x) / 2.0;
  const double own_tiles = plan.row_tiles * plan.warp_k_tiles;
  const double warps = plan.warps_n * plan.warps_k / 4.0;  // for each scheduler
  const double issue = (std::ceil(warps) + warps) / 2 * costs.issue.of(own_tiles, effort, fragments * width);
  // The widest tiles read more from the L2 cache, and for that power the card lowers its clock.
  const double tensor = warps * own_tiles * s.token_tiles * width * costs.tensor * (plan.tokens > 128 ? 1.03 : 1);
  const double loads = plan.warps_k * plan.warp_k_tiles * s.step_kib * costs.for_kib;
  const double chain = costs.chain.of(own_tiles, effort, fragments) + costs.refill / (plan.stages - 1);
  const double blocks = std::lerp(s.most_blocks, std::max(s.mean_blocks, 1.0), costs.evening);
  const double step = slowest({blocks * slowest({issue, tensor, loads}, 4), s.waves * chain}, 4);

  double exchange = plan.split * plan.warps_k > 1 ? s.tiles * plan.warps_k * plan.tokens * costs.for_part : 0;
  if (plan.warps_k > 1) exchange += costs.across_warps;
  if (plan.split > 1)
    exchange += costs.across_blocks + plan.split * costs.for_peer + (has_inbox(plan) ? 0 : costs.without_inbox);
  const double start =
      costs.start + (plan.split > 2 ? costs.large_start : 0) + (plan.resident == 1 ? costs.lone_start : 0);
  return slowest({s.memory + costs.memory_gap, start + s.steps * step + s.waves * exchange}, 4);
}

// A kernel that moves so many bytes, at a share of the speed of reading.
double streaming_time(double bytes, double share, const GpuProblem& problem) {
  return 2.5 + bytes / (share * problem.bandwidth);
}

// `add_parts`, for so many parts of each result.
double adding_time(int parts, std::int64_t tokens, const GpuProblem& problem) {
  return streaming_time(4.0 * (parts + 1) * static_cast<double>(tokens * problem.rows), 0.55, problem);
}

}  // namespace

// The costs of the kernels without a ring are those of a plain integer beside float16.
double estimated_time_in_terms(const GpuPlan& plan, const GpuProblem& problem, std::int64_t tokens, int passes) {
  const double share = static_cast<double>(float32_terms * tokens) / (1 << problem.segment);
  const double effort = plan.has_ring() ? 1 : 1.15 * with_mma.effort.of(plan, problem);
  return passes * share * effort * estimated_time(plan, problem) + adding_time(float32_terms * passes, tokens, problem);
}

// `mma.sync` is taken to have two thirds of the speed of `wgmma`.
double estimated_dense_time(const GpuPlan& plan, const GpuProblem& problem, std::int64_t tokens, int weight_terms) {
  const std::int64_t block_n = tile_rows * plan.warps_n;
  const std::int64_t columns = problem.packing->columns();
  const auto products = static_cast<double>((weight_terms == 1 ? 3 : 6) * block_n * plan.tokens * plan.warp_k_tiles);
  const double step = (weight_terms == 1 ? 0.57 : 0.4) + products * (problem.target->has("sm_90a") ? 4.4e-6 : 6.6e-6);
  const double block = 6.5 + step * static_cast<double>(ceil_div(columns, 16 * plan.warp_k_tiles * plan.split));
  const auto for_slab = [&](std::int64_t rows) {
    const std::int64_t blocks = ceil_div(rows, block_n) * ceil_div(tokens, plan.tokens) * plan.split;
    const double multiplying = block * static_cast<double>(ceil_div(blocks, problem.processors));
    const auto bytes = static_cast<double>(2 * rows * columns * weight_terms);
    return streaming_time(bytes, 0.6, problem) + slowest({streaming_time(bytes, 0.9, problem), multiplying}, 4);
  };
  const auto [slabs, rest] = std::div(problem.rows, tile_rows * plan.row_tiles);
  return static_cast<double>(slabs) * for_slab(tile_rows * plan.row_tiles) + (rest > 0 ? for_slab(rest) : 0) +
         (plan.split > 1 ? adding_time(plan.split, tokens, problem) : 0);
}

double estimated_time(const GpuPlan& plan, const GpuProblem& problem) {
  const Schedule schedule(plan, problem);
  if (plan.kernel == GpuPlan::gemm_cp_async) return for_gemm_cp_async(plan, problem, schedule);
  return plan.has_ring() ? with_ring(plan, problem, schedule) : for_gemv_cp_async(plan, schedule);
}

}  // namespace bitlathe

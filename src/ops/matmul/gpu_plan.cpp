#include "ops/matmul/gpu_plan.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <span>
#include <utility>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "runtime/formula.hpp"

namespace bitlathe {
namespace {

constexpr int deepest_ring = 10;

struct BlockShape {
  int warps_n;
  int warps_k;
  int row_tiles;
  int warp_k_tiles;
};

std::int64_t spans_in_tile(const Packing& packing) {
  return std::max<std::int64_t>(packing.tile_columns / packing.span, 1);
}

// Where scale blocks or wide codes take many registers, a warp can have only one tile of rows.
bool is_bulky(const GpuProblem& problem) {
  const bool many_scales = spans_in_tile(*problem.packing) > 2 && !problem.by_quarters();
  return problem.packing->tile_words > 512 || problem.packing->grid != nullptr || (problem.heavy && many_scales);
}

void add_gemv_cp_async(const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  constexpr std::array<std::array<int, 3>, 10> shapes{
      {{1, 8, 2}, {1, 8, 1}, {1, 4, 2}, {1, 4, 1}, {2, 4, 2}, {2, 4, 1}, {2, 2, 2}, {4, 2, 2}, {4, 1, 2}, {4, 1, 1}}};
  const int tokens = 1 << problem.segment;
  for (const auto [warps_n, warps_k, row_tiles] : shapes) {
    if ((tokens <= 4 && warps_n == 4 && warps_k == 2) || (row_tiles > 1 && is_bulky(problem))) continue;
    if (tokens > 32 * warps_n) continue;  // the addresses of so much x would not stay in registers
    for (const int split : {1, 2, 4, 8}) {
      if (split > 1 &&
          (!problem.target->has("sm_90") || split * warps_k > std::min<std::int64_t>(16, problem.packing->k_tiles)))
        break;
      for (const int stages : {3, 5})
        plans.push_back({GpuPlan::gemv_cp_async, tokens, warps_n, warps_k, row_tiles, split, stages});
    }
  }
}

void add_gemm_cp_async(const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  const int tokens = std::clamp(1 << problem.segment, 8, spans_in_tile(*problem.packing) > 2 ? 32 : 64);
  for (const int warps : {4, 8}) {
    for (int row_tiles = 1; row_tiles <= (is_bulky(problem) ? 1 : 2); ++row_tiles) {
      GpuPlan plan{
          .kernel = GpuPlan::gemm_cp_async, .tokens = tokens, .warps_n = warps, .row_tiles = row_tiles, .stages = 3};
      while (plan.tokens > 8 && shared_size(plan, problem) > problem.target->shared_limit) plan.tokens /= 2;
      if (plan.tokens == 64) plan.stages = 2;  // a step outlasts a load
      const std::int64_t jobs = ceil_div(problem.rows, std::int64_t{tile_rows} * warps * row_tiles) *
                                ceil_div(1 << problem.segment, plan.tokens);
      for (const int split : {1, 2, 3, 4, 6, 8}) {
        const bool adds_work =
            jobs * warps * (split - 1) < 16 * problem.processors && 2 * split <= problem.packing->k_tiles;
        const bool is_bounded = problem.segment < last_segment;  // and so is the workspace
        if (split > 1 && !(problem.may_add_split_k_pass && adds_work && is_bounded)) break;
        plan.split = split;
        plans.push_back(plan);
      }
    }
  }
}

int most_stages(GpuPlan plan, const GpuProblem& problem) {
  const std::int64_t room = (problem.target->shared_limit + 1024) / plan.resident - 1024;
  int most = 0;
  for (int step = 8; step > 0; step /= 2) {
    plan.stages = most + step;
    if (plan.stages <= deepest_ring && shared_size(plan, problem) <= room) most = plan.stages;
  }
  return most;
}

// It depends on the weight alone. Few tokens need it to fill the card, and many then pay for it too. On an H100
// that stays under a quarter if each part has 14 tiles, and large clusters reach 89% of the places, two on each SM.
int invariant_split(const GpuPlan& plan, const GpuProblem& problem) {
  const std::int64_t jobs = ceil_div(problem.rows, 64);
  const auto pays = [&](int split) {
    const double places = (split > 2 ? 2 * 0.89 : 1) * problem.processors;
    return static_cast<double>(split * jobs) <= places && problem.packing->k_tiles >= 14 * split;
  };
  if (plan.kernel != GpuPlan::gemm_wgmma || problem.is_stack) return 1;
  return *std::ranges::find_if(invariant_splits, [&](int split) { return split == 1 || pays(split); });
}

// A plan for each split of K that leaves no block waiting, with as many stages as there is room for.
void add_rings(GpuPlan plan, const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  const std::int64_t jobs = ceil_div(problem.rows, std::int64_t{tile_rows} * plan.warps_n * plan.row_tiles) *
                            ceil_div(1 << problem.segment, plan.tokens);
  const std::int64_t steps = ceil_div(problem.packing->k_tiles, plan.warps_k * plan.warp_k_tiles);
  const int places = problem.processors * (plan.kernel == GpuPlan::gemm_wgmma ? plan.resident : 1);
  const int invariant = invariant_split(plan, problem);
  for (const int split : {1, 2, 3, 4, 6, 8}) {
    const bool fits = split == 1 || (jobs * split <= places && 2 * split <= steps);
    if (plan.warps_n > 10 && split > 2 && !problem.batch_invariant) break;  // such clusters find too few places
    if (problem.batch_invariant ? split != invariant : !fits) continue;
    plan.split = split;
    plan.stages = most_stages(plan, problem);
    if (plan.stages >= 3) plans.push_back(plan);
  }
}

// Half a multiprocessor for each block, so that the next kernel's has room to start.
void add_gemv_tma(const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  constexpr std::array<BlockShape, 20> shapes{{{1, 4, 1, 1}, {1, 8, 1, 1}, {1, 8, 1, 2},  {2, 4, 1, 1}, {1, 8, 2, 1},
                                               {3, 4, 1, 1}, {4, 2, 1, 1}, {4, 2, 1, 2},  {2, 4, 2, 1}, {1, 8, 4, 1},
                                               {5, 2, 1, 1}, {6, 2, 1, 1}, {7, 1, 1, 2},  {8, 1, 1, 1}, {8, 1, 1, 2},
                                               {9, 1, 1, 1}, {9, 1, 1, 2}, {10, 1, 1, 1}, {4, 2, 2, 1}, {7, 1, 2, 1}}};
  constexpr std::array<BlockShape, 5> in_order{{{1, 1, 1, 4}, {2, 1, 1, 4}, {4, 1, 1, 1}, {4, 1, 1, 2}, {8, 1, 1, 2}}};
  const int tokens = 1 << problem.segment;
  for (const auto [warps_n, warps_k, row_tiles, warp_k_tiles] :
       problem.batch_invariant ? std::span<const BlockShape>(in_order) : shapes) {
    const bool is_one_bit = problem.packing->tile_words == 64 && spans_in_tile(*problem.packing) == 1;
    // A block's threads share half the registers.
    const bool is_wide = problem.packing->tile_words > 512;
    const bool cramped = (row_tiles > 2 && !is_one_bit) || warps_n * warps_k > (is_wide ? 8 : 10);
    if ((is_bulky(problem) && row_tiles * warp_k_tiles > 1) || (is_wide && warps_n > 4) || (cramped && problem.heavy) ||
        (row_tiles > 2 && tokens > 8))
      continue;
    add_rings({GpuPlan::gemv_tma, tokens, warps_n, warps_k, row_tiles, 1, 0, 2, warp_k_tiles}, problem, plans);
  }
}

// They go first, in the order of the plans that they are made from. The row takes its room from the ring.
void add_gemv_gather(const GpuProblem& problem, std::vector<GpuPlan>& plans) {
  std::vector<GpuPlan> gathering;
  for (GpuPlan plan : plans) {
    if (std::exchange(plan.kernel, GpuPlan::gemv_gather) != GpuPlan::gemv_tma) continue;
    plan.stages = most_stages(plan, problem);
    if (plan.stages >= 3) gathering.push_back(plan);
  }
  plans.insert(plans.begin(), gathering.begin(), gathering.end());
}

// ptxas serializes `wgmma` if a thread's registers do not suffice.
bool registers_suffice(const GpuPlan& plan, const GpuProblem& problem) {
  const bool one_group = plan.warps_n * plan.warps_k == 4;
  if (size_of(problem.x) == 1 && !problem.requantized) {
    const int accumulators = plan.row_tiles * plan.tokens;
    const bool stays_whole = problem.x == DType::int8 && problem.packing->has_short_sums();
    return plan.resident == 1 && plan.warps_n <= 8 && accumulators <= (stays_whole ? 256 : 128) &&
           plan.row_tiles * plan.warp_k_tiles == 2;  // one tile overlaps the other
  }
  const std::int64_t for_each_tile = plan.tokens / 2 + problem.packing->tile_words / 32 + (problem.heavy ? 16 : 4);
  const int for_the_rest = problem.heavy ? 76 : 52;  // fragments, scales and addresses
  const int available = plan.warps_n > 8     ? 152
                        : plan.resident == 1 ? 232
                        : one_group          ? 168
                                             : 96;  // of 512, by the warps on a scheduler
  return plan.row_tiles * for_each_tile + for_the_rest <= available && (plan.row_tiles == 1 || available > 96) &&
         (plan.row_tiles * plan.warp_k_tiles == 1 || !is_bulky(problem));
}

void add_gemm_wgmma(GpuProblem problem, std::vector<GpuPlan>& plans) {
  problem.heavy &= !problem.rounds_scales || problem.looks_up_slowly();
  constexpr std::array<BlockShape, 10> shapes{{{4, 1, 1, 1},
                                               {4, 1, 1, 2},
                                               {4, 1, 2, 1},
                                               {4, 2, 1, 1},
                                               {4, 2, 2, 1},
                                               {8, 1, 1, 1},
                                               {8, 1, 1, 2},
                                               {8, 1, 2, 1},
                                               {12, 1, 1, 1},
                                               {12, 1, 1, 2}}};
  const int m = std::max(1 << problem.segment, 8);
  for (int tokens = std::clamp(m / 4, std::min(m, problem.batch_invariant ? 8 : 32), 128); tokens <= std::min(m, 256);
       tokens *= 2) {
    for (const auto [warps_n, warps_k, row_tiles, warp_k_tiles] : shapes) {
      if (warps_k > 1 && problem.batch_invariant) continue;
      for (int resident = warps_n * warps_k == 4 ? 2 : 1; resident <= (warps_n > 8 ? 1 : 2); ++resident) {
        const GpuPlan plan{GpuPlan::gemm_wgmma, tokens, warps_n, warps_k, row_tiles, 1, 0, resident, warp_k_tiles};
        if (registers_suffice(plan, problem)) add_rings(plan, problem, plans);
      }
    }
  }
}

// No such card has timed these. The accumulator is as large as the registers allow.
GpuPlan mfma_plan(const GpuProblem& problem) {
  const bool is_intel = problem.target->has("dpas");
  const bool has_room = problem.target->has("mfma") && spans_in_tile(*problem.packing) <= 2;
  const int most = has_room ? 64 : is_intel && (problem.heavy || problem.x == DType::bfloat16) ? 16 : 32;
  const int tokens = std::clamp(1 << problem.segment, is_intel ? 8 : 16, most);
  if (problem.segment > 4 || problem.batch_invariant)
    return {GpuPlan::gemm_mfma, tokens, 4, 1, is_intel || problem.heavy ? 1 : 2};
  const auto parts = std::bit_floor<std::uint64_t>(std::min<std::int64_t>(problem.packing->k_tiles, 8));
  return {GpuPlan::gemm_mfma, tokens, 1, static_cast<int>(parts), 1};
}

}  // namespace

std::vector<GpuPlan> ranked_plans(const GpuProblem& problem, std::int64_t tokens, std::optional<GpuPlan> tuned) {
  if (problem.target->family != Family::cuda) return {mfma_plan(problem)};
  std::vector<GpuPlan> plans = gpu_plans(problem);
  if (tuned && size_of(problem.x) > 1) {
    std::ranges::stable_partition(plans, [&](GpuPlan plan) {
      if (plan.has_ring()) plan.stages = tuned->stages;  // which follow from the room that a format leaves
      return plan == *tuned;
    });
  }
  for (GpuPlan& plan : plans) plan = fitted(plan, tokens);
  if (problem.may_gather) add_gemv_gather(problem, plans);
  return plans;
}

int segment_of(std::int64_t m) {
  return std::min(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(m - 1))), last_segment);
}

bool sheds_tokens(std::int64_t m) {
  const int segment = segment_of(m);
  return segment >= 6 && segment <= 8 && 4 * m <= 3 << segment;
}

std::int64_t largest_with_same_plans(std::int64_t m) {
  const std::int64_t end = std::int64_t{1} << segment_of(m);
  return sheds_tokens(m) ? end / 4 * 3 : end;
}

GpuPlan fitted(GpuPlan plan, std::int64_t m) {
  if (plan.kernel == GpuPlan::gemm_wgmma && plan.tokens >= 32 && sheds_tokens(m)) plan.tokens = plan.tokens / 4 * 3;
  return plan;
}

GpuPlan narrowed(GpuPlan plan, int tokens, const GpuProblem& problem) {
  plan.tokens = tokens;
  plan.stages = most_stages(plan, problem);
  return plan;
}

std::vector<std::int64_t> sizes_with_own_kernels(std::int64_t max_m) {
  std::vector<std::int64_t> sizes;
  for (std::int64_t m = 1; m <= std::min<std::int64_t>(max_m, 1 << last_segment); m = sizes.back() + 1)
    sizes.push_back(std::min(largest_with_same_plans(m), max_m));
  return sizes;
}

bool has_inbox(const GpuPlan& plan) {
  static const Formula inbox_size({"matmul.cuda.shared_memory", "inbox_size"});
  return inbox_size({plan.tokens, plan.warps_n, plan.warps_k, plan.row_tiles, plan.split, plan.stages,
                     plan.warp_k_tiles, 0}) > 0;
}

std::int64_t shared_size(const GpuPlan& plan, const GpuProblem& problem) {
  static const auto formula_for = [](int kernel) {
    return Formula({"matmul.cuda.shared_memory", "shared_size", {{"kernel", name_of_kernel(kernel)}}});
  };
  static const std::array formulas{formula_for(0), formula_for(1), formula_for(2), formula_for(3)};
  const int kernel = plan.kernel == GpuPlan::gemv_gather ? GpuPlan::gemv_tma : plan.kernel;
  const Packing& packing = *problem.packing;
  return formulas.at(kernel)({plan.tokens, plan.warps_n, plan.warps_k, plan.row_tiles, plan.split, plan.stages,
                              plan.warp_k_tiles, longest_row(plan, packing), packing.tile_words / 4,
                              packing.grid != nullptr ? std::ssize(packing.grid->points) : 0, packing.block_span,
                              packing.scale_block_size, problem.looks_up ? packing.bits : 0, size_of(problem.x)});
}

std::vector<GpuPlan> tall_plans(const GpuProblem& problem) {
  constexpr std::int64_t four_bits = 256;  // words in a tile; only narrow codes were timed, and their rings always fit
  if (!problem.target->has("sm_90a") || is_bulky(problem) || problem.packing->tile_words > four_bits) return {};
  constexpr int kernel = GpuPlan::gemv_tma;
  std::vector<GpuPlan> plans{{.kernel = kernel, .warps_n = 8, .row_tiles = 2, .stages = 4, .resident = 2},
                             {.kernel = kernel, .warps_n = 12, .stages = 4, .warp_k_tiles = 2},
                             {.kernel = kernel, .warps_n = 8, .stages = 6, .resident = 2, .warp_k_tiles = 2}};
  // The fullest last wave wins, and then the tallest job.
  std::ranges::stable_sort(plans, {}, [&](const GpuPlan& plan) {
    return round_up(problem.rows, std::int64_t{tile_rows} * plan.warps_n * plan.row_tiles * problem.processors);
  });
  return plans;
}

std::vector<GpuPlan> gpu_plans(const GpuProblem& problem) {
  std::vector<GpuPlan> plans;
  const auto drop_misfits = [&] {
    std::erase_if(plans,
                  [&](const GpuPlan& plan) { return shared_size(plan, problem) > problem.target->shared_limit; });
  };
  // `wgmma` sums in the same order whatever the number of tokens, but not in that of the other kernels.
  const bool has_wgmma = problem.target->has("sm_90a") && problem.may_round_weights;
  if (has_wgmma && (problem.segment >= 4 || problem.batch_invariant)) add_gemm_wgmma(problem, plans);
  if (problem.target->has("sm_90") && problem.segment <= 4 && !(has_wgmma && problem.batch_invariant))
    add_gemv_tma(problem, plans);
  const bool has_ring = !plans.empty();
  if (!has_ring && problem.segment <= 5 && !problem.batch_invariant) add_gemv_cp_async(problem, plans);
  drop_misfits();
  if (plans.empty() || (!has_ring && problem.segment >= 4)) add_gemm_cp_async(problem, plans);
  drop_misfits();
  std::multimap<double, GpuPlan> by_time;
  for (const GpuPlan& plan : plans) by_time.emplace(estimated_time(plan, problem), plan);
  std::ranges::transform(by_time, plans.begin(), [](const auto& entry) { return entry.second; });
  return plans;
}

}  // namespace bitlathe

#include "ops/matmul/gpu_dense.hpp"

#include <algorithm>
#include <limits>

#include "ops/matmul/gpu_operands.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t largest_slab = 96 << 20;         // bytes, unless one block's rows take more
constexpr std::int64_t largest_dense_parts = 32 << 20;  // bytes, of a split K
constexpr std::int64_t gemv_tokens = 16;                // up to which reading the weight takes most of the time

std::int64_t block_k_of(const GpuPlan& plan) { return std::int64_t{16} * plan.warp_k_tiles; }

// Whether a bfloat16 holds each unscaled value, and nothing is added after the scaling.
bool has_exact_levels(const Scheme& scheme) { return terms_of_weights(scheme.format) == 1 && !is_shifted(scheme); }

// If a step then has one scale, that goes on the accumulator.
int slab_terms(const PackedWeight& weight, const GpuPlan& plan) {
  return has_exact_levels(weight.scheme) && weight.packing.span >= block_k_of(plan) ? 1 : float32_terms;
}

lang::Constants::value_type scales_constant(int terms) {
  if (terms > 1) return {"scales", {}};
  return {"scales.aligned", false};
}

Request slab_request(const PackedWeight& weight, int terms) {
  lang::Constants constants = scheme_constants(weight.scheme, weight.packing);
  constants.insert(scales_constant(terms));
  return {"quant.dequantize", "dequantize_terms", std::move(constants)};
}

Request dense_request(const PackedWeight& weight, const GpuPlan& plan, const EpilogueForm& epilogue) {
  lang::Constants constants = constants_of(epilogue);
  constants.merge(lang::Constants{{"plan.block_m", plan.tokens},
                                  {"plan.block_n", tile_rows * plan.warps_n},
                                  {"plan.block_k", block_k_of(plan)},
                                  {"plan.stages", plan.stages},
                                  {"parts.aligned", false}});
  constants.insert(scales_constant(slab_terms(weight, plan)));
  return {"matmul.cuda.dense", name_of_kernel(plan.kernel), std::move(constants)};
}

// The float32 result takes the place of one operand's stages.
std::int64_t dense_shared_size(const PackedWeight& weight, const GpuPlan& plan) {
  const std::int64_t block_n = tile_rows * plan.warps_n;
  const std::int64_t line = 2 * block_k_of(plan) * plan.stages;
  const std::int64_t operands = (float32_terms * plan.tokens + slab_terms(weight, plan) * block_n) * line;
  return operands + block_n * std::max<std::int64_t>(4 * plan.tokens - line, 0) + 2048;
}

// The largest that fits. Steps are short if that leaves each with one scale, or if `mma.sync` would otherwise spill.
GpuPlan dense_tile(const PackedWeight& weight, const Target& target, std::int64_t tokens) {
  const bool has_short_groups = weight.packing.span == 32 && has_exact_levels(weight.scheme);
  GpuPlan plan{.kernel = GpuPlan::gemm_dense, .warps_n = 8};
  for (const auto& [block_m, steps] : {std::pair(128, 4), {128, 2}, {64, 4}, {64, 2}}) {
    const bool needs_short_steps = has_short_groups || (block_m > 64 && !target.has("sm_90a"));
    if ((block_m > 64 && tokens <= 64) || (steps > 2 && needs_short_steps)) continue;
    plan.tokens = block_m;
    plan.warp_k_tiles = steps;
    for (const int stages : {4, 3, 2}) {
      plan.stages = stages;
      if (dense_shared_size(weight, plan) <= target.shared_limit) return plan;
    }
  }
  return plan;
}

}  // namespace

// An infinite weight would meet terms of x that are zero, and a tiny one would lose its lower terms.
bool may_dequantize_first(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  return call.xs[0].dtype == DType::float32 && weight.facts.target.family == Family::cuda && !call.batch_invariant &&
         call.epilogues[0].tokens() > gemv_tokens && weight.magnitudes.finite &&
         weight.magnitudes.boost(weight.scheme.format, DType::bfloat16) == 1.0;
}

std::pair<GpuPlan, double> best_dense_plan(const PackedWeight& weight, const GpuProblem& problem, std::int64_t tokens) {
  GpuPlan plan = dense_tile(weight, *problem.target, tokens);
  const int terms = slab_terms(weight, plan);
  const std::int64_t block_n = tile_rows * plan.warps_n;
  const std::int64_t most_blocks = std::clamp<std::int64_t>(
      largest_slab / (2 * block_n * terms * weight.packing.columns()), 1, ceil_div(weight.rows(), block_n));
  std::pair best{plan, std::numeric_limits<double>::infinity()};
  for (const int split : {1, 2, 3, 4, 6, 8, 12, 16}) {
    const bool is_bounded =
        segment_of(tokens) < last_segment && 4 * tokens * split * weight.rows() <= largest_dense_parts;
    if (split > 1 && (!is_bounded || split > weight.packing.k_tiles)) break;
    for (std::int64_t blocks = most_blocks; 2 * blocks >= most_blocks; --blocks) {  // some slab fills its last wave
      plan.split = split;
      plan.row_tiles = static_cast<int>(blocks * plan.warps_n);
      if (const double time = estimated_dense_time(plan, problem, tokens, terms); time < best.second)
        best = {plan, time};
    }
  }
  return best;
}

std::vector<Request> dense_requests(const PackedWeight& weight, const GpuPlan& plan, const EpilogueForm& epilogue) {
  return {gather_request(DType::float32, DType::bfloat16, true), slab_request(weight, slab_terms(weight, plan)),
          dense_request(weight, plan, epilogue), add_parts_request(epilogue)};
}

void add_dense_matmul(LaunchList& list, const MatmulCall& call, const GpuPlan& plan) {
  const PackedWeight& weight = *call.weight;
  const std::int64_t columns = weight.packing.columns();
  const std::int64_t tokens = call.epilogues[0].tokens();
  const std::int64_t slab_rows = std::min(tile_rows * plan.row_tiles, weight.rows());
  const int terms = slab_terms(weight, plan);
  const ArrayView x =
      reshaped(staged(list, weight, call.xs, float32_terms, true), {call.tokens(), float32_terms * columns});
  const ArrayView slab = list.workspace(DType::bfloat16, {slab_rows, terms, columns});
  const ArrayView parts = list.workspace(DType::float32, {plan.split > 1 ? plan.split : 0, tokens, weight.rows()});
  std::optional<ArrayView> scales;  // a step's lie side by side
  if (terms == 1)
    scales = with_axes_swapped(list.workspace(DType::float32, {columns / block_k_of(plan), slab_rows}), 0, 1);
  GpuPlan tile = plan;  // without what is given at launch
  tile.split = tile.row_tiles = 1;
  for (std::int64_t first_token = 0; const Epilogue& epilogue : call.epilogues) {
    for (std::int64_t first_row = 0; first_row < weight.rows(); first_row += slab_rows) {
      const std::int64_t rows = std::min(slab_rows, weight.rows() - first_row);
      list.add(weight.kernel(slab_request, terms), weight.fields(weight.expert(call.expert)), first_row,
               slice(slab, 0, rows), scales);
      list.add(weight.kernel(dense_request, tile, epilogue.form()), slice(x, first_token, tokens),
               reshaped(slab, {rows, terms * columns}), scales, first_row, parts,
               epilogue.fields(weight.scheme.columns));
    }
    if (plan.split > 1) add_parts(list, weight, reshaped(parts, {plan.split, tokens, 1, weight.rows()}), epilogue);
    first_token += tokens;
  }
}

}  // namespace bitlathe

#include "ops/dispatches.hpp"

#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/gpu_operands.hpp"

namespace bitlathe {
namespace {

using queue::Dispatch;
using Arrays = std::span<const ArrayView>;

// Adds the arrays that are there. The result points them at the ones that a submission has bound.
template <typename Options, typename... Members>
auto add_optional(Dispatch& dispatch, const Options& options, Members... members) {
  const std::size_t first = dispatch.arrays.size();
  for (const auto member : {members...}) {
    if (const std::optional<ArrayView>& array = options.*member) dispatch.add(checked("an array", *array), false);
  }
  return [=](Arrays arrays) {
    Options moved = options;
    for (std::size_t next = first; const auto member : {members...}) {
      if (moved.*member) moved.*member = arrays[next++];
    }
    return moved;
  };
}

double product_seconds(const PackedWeight& weight, std::int64_t tokens) {
  const std::int64_t matrices = weight.matrices();
  if (weight.facts.target.has("sm_80") && matrices == 1 && weight.blocks.empty()) {
    const DType floats = fits_float16(weight.scheme.format) ? DType::float16 : DType::bfloat16;
    const GpuProblem problem = gpu_problem(weight, tokens, floats, floats, false);
    const double segments = static_cast<double>(tokens) / (1 << problem.segment);
    return 1e-6 * estimated_time(gpu_plans(problem).at(0), problem) * std::max(segments, 1.0);
  }
  const double fraction = static_cast<double>(std::min(tokens, matrices)) / static_cast<double>(matrices);
  return rough_seconds(*weight.device, fraction * static_cast<double>(weight.size),
                       static_cast<double>(tokens) * static_cast<double>(weight.rows() * weight.scheme.columns));
}

Dispatch product(std::string_view kind, const PackedWeight& weight, std::int64_t tokens) {
  return {text("{} {} x {}", kind, tokens, bracketed(weight.shape)), product_seconds(weight, tokens),
          !weight.blocks.empty()};
}

}  // namespace

// For each processor: a core with AVX2, or a multiprocessor of an H100.
double rough_seconds(const Device& device, double bytes, double products) {
  const bool has_tensor_cores = device.facts.target.has("warps");
  const double alone = std::max(bytes / (has_tensor_cores ? 20e9 : 8e9), products / (has_tensor_cores ? 2e12 : 25e9));
  return 2e-6 + alone / device.facts.processors;
}

void record_matmul(const ArrayView& x, const Weight& w, const ArrayView& y, const MatmulOptions& options) {
  const PackedWeight& weight = w.packed();
  Dispatch dispatch = product("matmul", weight, element_count(x.shape) / weight.scheme.columns);
  dispatch.add(checked("x", x), false);
  dispatch.add(checked("out", y), true);
  const auto bound =
      add_optional(dispatch, options, &MatmulOptions::bias, &MatmulOptions::x_scales, &MatmulOptions::residual);
  dispatch.prepare = [w, bound](Arrays arrays) {
    return bound_to(*w.packed().device, matmul_launches(arrays[0], w, arrays[1], bound(arrays)));
  };
  queue::record(*weight.device, std::move(dispatch));
}

void record_experts(const ArrayView& x, const Weight& w, const ArrayView& ids, const ArrayView& y,
                    const ExpertsOptions& options) {
  Dispatch dispatch = product("experts", w.packed(), element_count(ids.shape));
  dispatch.add(checked("x", x), false);
  dispatch.add(checked("expert_ids", ids), false);
  dispatch.add(checked("out", y), true);
  const auto bound = add_optional(dispatch, options, &ExpertsOptions::routing_weights, &ExpertsOptions::bias);
  dispatch.prepare = [w, bound](Arrays arrays) {
    return bound_to(*w.packed().device, experts_launches(arrays[0], w, arrays[1], arrays[2], bound(arrays)));
  };
  queue::record(*w.packed().device, std::move(dispatch));
}

}  // namespace bitlathe

// kernels/gpu_routing.py explains pairs and shares.
#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "ops/arrays.hpp"
#include "ops/experts.hpp"
#include "ops/gpu_operands.hpp"
#include "ops/requests.hpp"
#include "support/integers.hpp"
#include "types/dtype.hpp"

namespace bitlathe {
namespace {

using Stage = GpuStage;

constexpr int widest_share = 7;  // as a segment

// A plan for single tokens needs no sorting, but reads an expert again for each of its pairs.
bool is_direct(const GpuPlan& plan) { return plan.tokens == 1; }

// Shares wide enough that most experts need only one, if the routing is about even.
int best_segment(std::int64_t pairs, std::int64_t experts) {
  if (2 * pairs <= experts || pairs <= 8) return 0;
  const double mean = static_cast<double>(pairs) / static_cast<double>(experts);
  return std::clamp(segment_of(std::llround(mean + std::sqrt(mean)) + 1), 3, widest_share);
}

std::vector<GpuPlan> plans_in(const PackedWeight& weight, int segment, std::int64_t pairs, DType x, DType y) {
  const std::int64_t tokens = std::int64_t{1} << segment;
  GpuProblem problem = gpu_problem(weight, tokens, x, y, false);
  problem.rows *= std::max(ceil_div(pairs, tokens), std::min(pairs, weight.shape[0]));
  std::vector<GpuPlan> plans = gpu_plans(problem);
  std::erase_if(plans, [&](const GpuPlan& plan) {
    return !plan.has_ring() || plan.tokens != tokens || (plan.split > 1 && !is_direct(plan));
  });
  if (!plans.empty()) return plans;
  problem.batch_invariant = true;  // which splits nothing
  return gpu_plans(problem);
}

// What the matmul needs to find its pairs.
struct Routes {
  Array x;
  std::optional<ArrayView> ids = {};
  std::optional<ArrayView> order = {};
  std::optional<ArrayView> shares = {};
  Array lists = {};
};

ArrayView as_words(ArrayView matrix) {
  matrix.dtype = DType::uint32;
  matrix.shape[1] /= 2;
  matrix.strides = {matrix.strides[0] / 2, 1};
  return matrix;
}

Routes sorted(const ExpertsCall& call, const ArrayView& x, int terms, int tokens) {
  const PackedWeight& weight = *call.weight;
  Device& device = *weight.device;
  const Stream stream = call.options->stream;
  const std::int64_t pairs = call.pairs() * terms;
  const std::int64_t experts = weight.shape[0] + 1;
  const std::int64_t rows = 1 + std::min(pairs, pairs / tokens + experts);
  const Array lists = scratch_array(device, DType::int32, {4 * rows + pairs + experts + 1}, stream);
  const ArrayView shares = view_on(device, lists.view.data, DType::int32, {rows, 4});
  const ArrayView order = slice(lists.view, 4 * rows, pairs);
  const ArrayView starts = slice(lists.view, 4 * rows + pairs, experts + 1);
  const Array lined_up = scratch_array(device, x.dtype, {pairs, x.shape[1]}, stream);
  weight
      .executable(variant(Stage::sort, call.ids.dtype, terms),
                  [&] { return Request{"gpu_routing", "sort", {{"ids.dtype", call.ids.dtype}, {"terms", terms}}}; })
      .run({call.ids, order, starts}, stream);
  weight
      .executable(variant(Stage::line_up, exact_log2(tokens), terms),
                  [&] { return Request{"gpu_routing", "line_up", {{"tokens", tokens}, {"terms", terms}}}; })
      .run({as_words(x), order, starts, as_words(lined_up.view), shares}, stream);
  return {lined_up, std::nullopt, order, shares, lists};
}

void multiply(const ExpertsCall& call, const Routes& routes, const GpuPlan& plan, const std::optional<ArrayView>& bias,
              const ArrayView& y, std::optional<int> term, bool is_rare) {
  const PackedWeight& weight = *call.weight;
  const ArrayView& x = routes.x.view;
  const GpuOperands operands{x.dtype, dtype_of(bias), y.dtype, size_of(y.dtype) == 2 && is_chunked(y), term};
  const auto request = [&] {
    return gpu_experts_request(weight.scheme, weight.packing, weight.magnitudes.finite, plan, operands,
                               dtype_of(routes.ids));
  };
  const std::uint64_t number =
      variant(Stage::multiply_routed, x.dtype, y.dtype, operands.bias.value_or(absent), term.value_or(-1),
              dtype_of(routes.ids).value_or(absent), operands.chunked_y, std::bit_width(y.shape[0] - std::uint64_t{1}));
  const Executable& kernel = is_rare ? weight.device->executable(request()) : weight.executable(number, request);
  const std::array<Argument, 12> arguments{x,
                                           {weight.words, true},
                                           {weight.records, true},
                                           {weight.global_scales, true},
                                           {weight.values, true},
                                           routes.ids,
                                           routes.order,
                                           routes.shares,
                                           bias,
                                           y,
                                           weight.magnitudes.boost(weight.scheme.format, x.dtype).value_or(1),
                                           std::int64_t{weight.device->facts.processors}};
  kernel.run(std::span(arguments).first(kernel.kernel().parameters.size()), call.options->stream);
}

void combine(const ExpertsCall& call, const ArrayView& parts, const std::optional<ArrayView>& bias, int terms) {
  const std::int64_t top_k = call.pairs() / call.y.shape[0];
  const int width = terms == 1 && size_of(parts.dtype) == 2 && is_chunked(call.y) ? 8 : 1;
  const auto request = [&] {
    lang::Constants constants = output_constants({parts.dtype, dtype_of(bias), call.y.dtype});
    constants.merge(lang::Constants{{"parts.dtype", parts.dtype},
                                    {"ids.dtype", call.ids.dtype},
                                    {"top_k", top_k},
                                    {"terms", terms},
                                    {"width", width}});
    constants.merge(call.routing_weights ? lang::Constants{{"weights.dtype", call.routing_weights->dtype}}
                                         : lang::Constants{{"weights", {}}});
    return Request{"gpu_routing", "combine", std::move(constants)};
  };
  const std::uint64_t number = variant(Stage::combine, call.y.dtype, call.ids.dtype, dtype_of(bias).value_or(absent),
                                       dtype_of(call.routing_weights).value_or(absent), top_k, terms, width);
  (top_k < 256 ? call.weight->executable(number, request) : call.weight->device->executable(request()))
      .run({parts, call.ids, bias, call.routing_weights, call.y}, call.options->stream);
}

}  // namespace

std::vector<GpuPlan> experts_plans(const PackedWeight& weight, std::int64_t given_pairs, DType x, DType y) {
  const auto pairs = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(given_pairs)));
  const int best = best_segment(pairs, weight.shape[0]);
  std::vector<GpuPlan> plans;
  for (const int segment : {best, best == 3 ? 0 : best - 1, best == 0 ? 3 : best + 1}) {
    if (segment < 0 || segment > widest_share) continue;
    for (const GpuPlan& plan : plans_in(weight, segment, pairs, x, y)) {
      if (std::ranges::count(plans, plan) == 0) plans.push_back(plan);
    }
  }
  return plans;
}

void experts_on_gpu(const ExpertsCall& call, const GpuPlan* given) {
  const PackedWeight& weight = *call.weight;
  const Stream stream = call.options->stream;
  const int terms = terms_of_x(weight.scheme.format, call.x.dtype);
  const std::vector<ArrayView> xs = as_matrices(call.x);
  const bool in_place = terms == 1 && xs.size() == 1 && !weight.packing.reordered && is_chunked(xs[0]);
  const Array x = in_place ? Array{xs[0], nullptr} : staged(weight, xs, terms, stream);
  const DType dtype = terms > 1 ? DType::float32 : call.y.dtype;

  const std::int64_t pairs = call.pairs() * terms;
  const auto choose = [&] {
    const std::vector<GpuPlan> plans = experts_plans(weight, pairs, x.view.dtype, dtype);
    return *std::ranges::find_if(plans, [&](const GpuPlan& plan) { return terms == 1 || !is_direct(plan); });
  };
  const GpuPlan plan =
      given != nullptr
          ? *given
          : weight.plan(variant(terms, x.view.dtype, dtype, std::bit_width(pairs - std::uint64_t{1})), choose);
  const Routes routes = is_direct(plan) ? Routes{x, call.ids} : sorted(call, x.view, terms, plan.tokens);
  if (terms == 1 && !call.routing_weights) {
    multiply(call, routes, plan, call.bias, call.y, std::nullopt, given != nullptr);
    return;
  }
  const int passes = terms > 1 ? terms_of_weights(weight.scheme.format) : 1;
  const Array parts = scratch_array(*weight.device, dtype, {passes, pairs, weight.rows()}, stream);
  for (int pass = 0; pass < passes; ++pass) {
    const ArrayView sums = view_on(*weight.device, slice(parts.view, pass, 1).data, dtype, {pairs, weight.rows()});
    multiply(call, routes, plan, terms == 1 ? call.bias : std::nullopt, sums,
             passes > 1 ? std::optional(pass) : std::nullopt, given != nullptr || terms > 1);
  }
  combine(call, parts.view, terms > 1 ? call.bias : std::nullopt, terms);
}

}  // namespace bitlathe

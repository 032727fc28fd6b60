// kernels/gpu_routing.py explains pairs and shares.
#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "ops/arrays.hpp"
#include "ops/experts.hpp"
#include "ops/gpu_operands.hpp"
#include "ops/requests.hpp"
#include "types/dtype.hpp"

namespace bitlathe {
namespace {

using Stage = GpuStage;

// How many pairs a share can hold.
constexpr std::array token_widths{1, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160};

// A plan for single tokens needs no sorting, but reads an expert again for each of its pairs.
bool is_direct(const GpuPlan& plan) { return plan.tokens == 1; }

// If tokens pick their experts about evenly.
double expected_shares(int width, double pairs, double experts) {
  if (width == 1) return pairs;
  const double mean = pairs / experts;
  if (mean > 8 * width) return pairs / width + experts / 2;
  constexpr double unevenness = 0.1;  // of the experts' popularity
  const double spread = std::sqrt(2 * (mean + std::pow(unevenness * mean, 2)));
  double shares = 1 - std::exp(-mean);
  for (int full = 1; full * width < mean + 3 * spread; ++full)
    shares += std::erfc((full * width + 0.5 - mean) / spread) / 2;
  return shares * experts;
}

// Best first, by times on an H100.
std::array<int, token_widths.size()> ranked_widths(const PackedWeight& weight, std::int64_t pairs) {
  const auto experts = static_cast<double>(weight.shape[0]);
  constexpr double decoding = 85;      // a share's weights take as long as multiplying them with so many tokens
  constexpr double bandwidth = 2.7e6;  // bytes a microsecond, which a share of 8 reaches
  constexpr double sorting = 6;        // microseconds
  const double for_token = static_cast<double>(weight.size) / experts / bandwidth / (decoding + 8);
  std::array<std::pair<double, int>, token_widths.size()> times{};
  std::ranges::transform(token_widths, times.begin(), [&](int width) {
    const double shares = expected_shares(width, static_cast<double>(pairs), experts);
    return std::pair(shares * (decoding + std::max(width, 8)) * for_token + (width > 1 ? sorting : 0), width);
  });
  std::ranges::sort(times);
  std::array<int, token_widths.size()> ranked{};
  std::ranges::transform(times, ranked.begin(), [](const auto& time) { return time.second; });
  return ranked;
}

// Weights cannot be fetched before the routes are known, so nothing is gained by leaving room for the next kernel. A
// ring of over half a multiprocessor keeps two blocks from landing on one; a still deeper ring is slower.
GpuPlan alone(GpuPlan plan, const GpuProblem& problem) {
  while (plan.stages < 16 && shared_size(plan, problem) <= problem.target->shared_limit / 2) ++plan.stages;
  return plan;
}

std::vector<GpuPlan> plans_of_width(const PackedWeight& weight, int width, std::int64_t pairs, DType x, DType y) {
  const auto tokens = static_cast<int>(std::bit_ceil(static_cast<unsigned>(width)));
  const auto bucket = static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(pairs)));  // which shares kernels
  GpuProblem problem = gpu_problem(weight, tokens, x, y, false);
  problem.rows *= std::llround(std::ceil(expected_shares(width, bucket, static_cast<double>(weight.shape[0]))));
  std::vector<GpuPlan> plans;
  for (GpuPlan plan : gpu_plans(problem)) {
    if (!plan.has_ring() || plan.tokens != tokens || (plan.split > 1 && !is_direct(plan))) continue;
    if (width < tokens) plan = narrowed(plan, width, problem);
    plans.push_back(plan.kernel == GpuPlan::streaming ? alone(plan, problem) : plan);
  }
  if (problem.rows >
      std::int64_t{256} * problem.processors) {  // with so many jobs, tall warps were always as good as the best
    std::ranges::stable_partition(plans, [&](const GpuPlan& plan) {
      return width > 8 && plan.kernel == GpuPlan::warpgroups && plan.row_tiles == 2 && plan.warps_k == 1;
    });
  }
  if (width == 1) {
    const std::vector<GpuPlan> tall = tall_plans(problem);
    const bool has_many_tiles = problem.rows > 10 * tile_rows * problem.processors;  // fewer need a split of K
    plans.insert(has_many_tiles ? plans.begin() : plans.end(), tall.begin(), tall.end());
  }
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
  const std::int64_t top_k = call.ids.shape[1];
  const int threads = pairs > 2048 ? 1024 : 256;
  const int batch = pairs > threads ? 8 : 1;
  weight
      .executable(variant(Stage::sort, call.ids.dtype, terms, top_k, top_k >> 8, threads / 32, batch),
                  [&] {
                    return Request{"gpu_routing",
                                   "sort",
                                   {{"ids.dtype", call.ids.dtype},
                                    {"form.top_k", top_k},
                                    {"form.threads", threads},
                                    {"form.batch", batch},
                                    {"terms", terms}}};
                  })
      .run({call.ids, order, starts}, stream);
  weight
      .executable(variant(Stage::line_up, tokens, terms),
                  [&] { return Request{"gpu_routing", "line_up", {{"tokens", tokens}, {"terms", terms}}}; })
      .run({as_words(x), order, starts, as_words(lined_up.view), shares}, stream);
  return {lined_up, std::nullopt, order, shares, lists};
}

void multiply(const ExpertsCall& call, const Routes& routes, const GpuPlan& plan, const std::optional<ArrayView>& bias,
              const ArrayView& y, std::optional<int> term) {
  const PackedWeight& weight = *call.weight;
  const ArrayView& x = routes.x.view;
  const GpuOperands operands{x.dtype, dtype_of(bias), y.dtype, size_of(y.dtype) == 2 && is_chunked(y), term};
  const auto request = [&] {
    return gpu_experts_request(weight.scheme, weight.packing, weight.magnitudes.finite, plan, operands,
                               dtype_of(routes.ids));
  };
  const std::uint64_t number = variant(Stage::multiply_routed, x.dtype, y.dtype, operands.bias.value_or(absent),
                                       term.value_or(-1), dtype_of(routes.ids).value_or(absent), operands.chunked_y);
  const Executable& kernel = weight.executable(number, request, plan);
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
  const std::uint64_t number =
      variant(Stage::combine, call.y.dtype, call.ids.dtype, dtype_of(bias).value_or(absent),
              dtype_of(call.routing_weights).value_or(absent), top_k, top_k >> 8, terms * width);
  call.weight->executable(number, request)
      .run({parts, call.ids, bias, call.routing_weights, call.y}, call.options->stream);
}

}  // namespace

std::vector<GpuPlan> experts_plans(const PackedWeight& weight, std::int64_t pairs, DType x, DType y) {
  const std::array ranked = ranked_widths(weight, pairs);
  std::vector<GpuPlan> plans;
  for (const int width : std::span(ranked).first(3)) {
    for (const GpuPlan& plan : plans_of_width(weight, width, pairs, x, y)) {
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
  const std::array ranked = ranked_widths(weight, pairs);
  const int width = ranked[terms > 1 && ranked[0] == 1 ? 1 : 0];  // terms must be sorted
  const std::uint64_t number = variant(width, x.view.dtype, dtype, std::bit_width(pairs - std::uint64_t{1}));
  const auto choose = [&] { return plans_of_width(weight, width, pairs, x.view.dtype, dtype).at(0); };
  const GpuPlan plan = given != nullptr ? *given : weight.plan(number, choose);
  const Routes routes = is_direct(plan) ? Routes{x, call.ids} : sorted(call, x.view, terms, plan.tokens);
  if (terms == 1 && !call.routing_weights) {
    multiply(call, routes, plan, call.bias, call.y, std::nullopt);
    return;
  }
  const int passes = terms > 1 ? terms_of_weights(weight.scheme.format) : 1;
  const Array parts = scratch_array(*weight.device, dtype, {passes, pairs, weight.rows()}, stream);
  for (int pass = 0; pass < passes; ++pass) {
    const ArrayView sums = view_on(*weight.device, slice(parts.view, pass, 1).data, dtype, {pairs, weight.rows()});
    multiply(call, routes, plan, terms == 1 ? call.bias : std::nullopt, sums,
             passes > 1 ? std::optional(pass) : std::nullopt);
  }
  combine(call, parts.view, terms > 1 ? call.bias : std::nullopt, terms);
}

}  // namespace bitlathe

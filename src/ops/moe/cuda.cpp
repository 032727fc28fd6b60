// kernels/moe/cuda_routing.py explains pairs and expert blocks.
#include <algorithm>
#include <string>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/requests.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/arrays.hpp"
#include "weights/residency.hpp"

namespace bitlathe {
namespace {

constexpr int routing_threads = 256;
constexpr std::int64_t max_experts = 8192;  // shared memory has two counts for each

// What the matmul needs to find its pairs.
struct Routes {
  Array x;
  std::optional<ArrayView> ids = {};
  std::optional<ArrayView> order = {};
  std::optional<ArrayView> expert_blocks = {};
  Array lists = {};
};

ArrayView as_words(ArrayView matrix) {
  matrix.dtype = DType::uint32;
  matrix.shape[1] /= 2;
  matrix.strides = {matrix.strides[0] / 2, 1};
  return matrix;
}

Request sorting_request(const PackedWeight& weight, DType ids, std::int64_t top_k, int batch, int tokens, int terms) {
  return {"moe.cuda_routing",
          "sort_pairs",
          {{"ids.dtype", ids},
           {"form.top_k", top_k},
           {"form.threads", routing_threads},
           {"form.own_experts", ceil_div(weight.shape[0] + 1, routing_threads)},
           {"form.batch", batch},
           {"form.tokens", tokens},
           {"form.terms", terms}}};
}

Request grouped_request(const PackedWeight& weight, const GpuPlan& plan, const GpuOperands& operands,
                        std::optional<DType> ids) {
  return gpu_experts_request(weight.scheme, weight.packing, weight.magnitudes.finite, plan, operands, ids);
}

Request combining_request(const GpuOperands& operands, DType ids, std::optional<DType> weights, std::int64_t top_k,
                          int terms, int width) {
  lang::Constants constants{{"parts.dtype", operands.x},
                            {"ids.dtype", ids},
                            optional_tensor("weights", weights),
                            {"top_k", top_k},
                            {"terms", terms},
                            {"width", width}};
  constants.merge(output_constants(operands));
  return {"moe.cuda_routing", "combine", std::move(constants)};
}

Routes sorted(const ExpertsCall& call, const ArrayView& x, int terms, int tokens) {
  const PackedWeight& weight = *call.weight;
  Device& device = *weight.device;
  const Stream stream = call.options->stream;
  const std::int64_t pairs = call.pairs() * terms;
  const std::int64_t experts = weight.shape[0] + 1;
  const std::int64_t rows = 1 + std::min(pairs, pairs / tokens + experts);
  const Array lists = scratch_array(device, DType::int32, {4 * rows + pairs}, stream);
  const ArrayView expert_blocks = view_on(device, lists.view.data, DType::int32, {rows, 4});
  const ArrayView order = slice(lists.view, 4 * rows, pairs);
  const Array lined_up = scratch_array(device, x.dtype, {pairs, x.shape[1]}, stream);
  const std::int64_t top_k = call.ids.shape[1];
  const int batch = call.pairs() > routing_threads ? 8 : 1;
  const std::int64_t blocks =
      std::min<std::int64_t>(ceil_div(call.pairs(), routing_threads / 32), 2 * device.facts.processors - 1);
  weight.kernel(sorting_request, call.ids.dtype, top_k, batch, tokens, terms)
      .run({call.ids, as_words(x), order, as_words(lined_up.view), expert_blocks, weight.shape[0], blocks}, stream);
  return {lined_up, std::nullopt, order, expert_blocks, lists};
}

// What one launch multiplies, and where its results go.
struct Product {
  PackedWeight::Expert arrays;
  Routes routes;
  std::optional<ArrayView> bias;
  std::span<const ArrayView> ys;  // [pairs, N] for each term of the weights
};

void multiply(const ExpertsCall& call, const GpuPlan& plan, const Product& product, const ArrayView& y,
              std::optional<int> term) {
  const PackedWeight& weight = *call.weight;
  const Routes& routes = product.routes;
  const std::optional<ArrayView>& bias = product.bias;
  const ArrayView& x = routes.x.view;
  const GpuOperands operands{x.dtype, dtype_of(bias), y.dtype, size_of(y.dtype) == 2 && is_chunked(y), term};
  const Executable& kernel = weight.kernel(grouped_request, plan, operands, dtype_of(routes.ids));
  const std::array<Argument, 12> arguments{x,
                                           {product.arrays.words, true},
                                           {product.arrays.scale_blocks, true},
                                           {product.arrays.global_scales, true},
                                           {weight.values, true},
                                           routes.ids,
                                           routes.order,
                                           routes.expert_blocks,
                                           bias,
                                           y,
                                           weight.magnitudes.boost(weight.scheme.format, x.dtype).value_or(1),
                                           std::int64_t{weight.device->facts.processors}};
  kernel.run(std::span(arguments).first(kernel.kernel().parameters.size()), call.options->stream);
}

void multiply(const ExpertsCall& call, const GpuPlan& plan, const Product& product) {
  for (int term = 0; term < std::ssize(product.ys); ++term)
    multiply(call, plan, product, product.ys[term], product.ys.size() > 1 ? std::optional(term) : std::nullopt);
}

// A row of what list_expert_blocks makes.
struct alignas(16) ExpertBlock {
  std::int32_t expert_or_count = 0;
  std::int32_t first = 0;
  std::int32_t end = 0;
  std::int32_t unused = 0;
};

// Each expert is a stack of one, with expert blocks that the host lists. The plan is that of the whole, and so are the
// bits.
void multiply_apart(const ExpertsCall& call, const Routing& routing, const GpuPlan& plan, const Product& whole,
                    std::int64_t terms) {
  const PackedWeight& weight = *call.weight;
  const Stream stream = call.options->stream;
  std::vector<ExpertBlock> rows;
  std::vector<std::int64_t> heads(weight.shape[0]);
  for (const std::int64_t expert : routing.chosen) {
    const auto begin = static_cast<std::int32_t>(terms * routing.starts[expert]);
    const auto end = static_cast<std::int32_t>(begin + terms * std::ssize(routing.pairs[expert]));
    heads[expert] = std::ssize(rows);
    rows.push_back({.expert_or_count = static_cast<std::int32_t>(ceil_div(end - begin, plan.tokens))});
    for (std::int32_t first = begin; first < end; first += plan.tokens)
      rows.push_back({.first = first, .end = std::min(first + plan.tokens, end)});
  }
  const Array table = scratch_array(*weight.device, DType::int32, {std::ssize(rows), 4}, stream);
  weight.device->upload(table.view.data, rows.data(), bytes_of(table.view), stream);

  hold_each(weight, routing.chosen, stream, [&](std::int64_t expert) {
    Product own = whole;
    own.arrays = weight.expert(expert);
    if (whole.bias) own.bias = slice(*whole.bias, expert, 1);
    if (!is_direct(plan)) {
      own.routes.expert_blocks = slice(table.view, heads[expert], 1 + rows[heads[expert]].expert_or_count);
      return multiply(call, plan, own);
    }
    own.routes.ids = view_on(*weight.device, slice(table.view, 1, 1).data, DType::int32,
                             {1, 1});  // the first expert block's expert, 0
    for (const std::int64_t pair : routing.pairs[expert]) {
      own.routes.x.view = slice(whole.routes.x.view, pair * whole.routes.x.view.shape[0] / call.pairs(), 1);
      multiply(call, plan, own, slice(whole.ys[0], pair, 1), std::nullopt);
    }
  });
}

void combine(const ExpertsCall& call, const ArrayView& parts, const std::optional<ArrayView>& bias, int terms) {
  const std::int64_t top_k = call.pairs() / call.y.shape[0];
  const int width = terms == 1 && size_of(parts.dtype) == 2 && is_chunked(call.y) ? 8 : 1;
  const GpuOperands operands{parts.dtype, dtype_of(bias), call.y.dtype};
  call.weight->kernel(combining_request, operands, call.ids.dtype, dtype_of(call.routing_weights), top_k, terms, width)
      .run({parts, call.ids, bias, call.routing_weights, call.y}, call.options->stream);
}

}  // namespace

void experts_on_gpu(const ExpertsCall& call, const GpuPlan* given) {
  const PackedWeight& weight = *call.weight;
  const Stream stream = call.options->stream;
  if (weight.shape[0] > max_experts)
    throw value_error("the stack has {} experts, but CUDA takes up to {}", weight.shape[0], max_experts);
  const int terms = terms_of_x(weight.scheme.format, call.x.dtype);
  const std::vector<ArrayView> xs = as_matrices(call.x);
  const bool in_place = terms == 1 && xs.size() == 1 && !weight.packing.reordered && is_chunked(xs[0]);
  const Array x = in_place ? Array{xs[0], nullptr} : staged(weight, xs, terms, stream);
  const DType dtype = terms > 1 ? DType::float32 : call.y.dtype;

  const std::int64_t pairs = call.pairs() * terms;
  const GpuPlan plan = given != nullptr ? *given : experts_plan(weight, pairs, x.view.dtype, dtype, terms > 1);
  const Routes routes = is_direct(plan) ? Routes{x, call.ids} : sorted(call, x.view, terms, plan.tokens);
  const auto multiply_into = [&](std::span<const ArrayView> ys) {
    const Product whole{weight.all_experts(), routes, terms == 1 ? call.bias : std::nullopt, ys};
    weight.has_experts_apart() ? multiply_apart(call, Routing(call), plan, whole, terms) : multiply(call, plan, whole);
  };
  if (terms == 1 && !call.routing_weights) return multiply_into({&call.y, 1});
  const int passes = terms > 1 ? terms_of_weights(weight.scheme.format) : 1;
  const Array parts = scratch_array(*weight.device, dtype, {passes, pairs, weight.rows()}, stream);
  std::vector<ArrayView> sums(passes);
  for (int pass = 0; pass < passes; ++pass)
    sums[pass] = view_on(*weight.device, slice(parts.view, pass, 1).data, dtype, {pairs, weight.rows()});
  multiply_into(sums);
  combine(call, parts.view, terms > 1 ? call.bias : std::nullopt, terms);
}

}  // namespace bitlathe

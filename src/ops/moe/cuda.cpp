// kernels/moe/cuda_routing.py explains pairs and expert blocks.
#include <algorithm>
#include <string>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "ops/gating.hpp"
#include "ops/matmul/gpu_levels.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/requests.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/arrays.hpp"
#include "weights/residency.hpp"

namespace bitlathe {
namespace {

// Of the kernel that sorts.
constexpr int few_threads = 256;
constexpr int many_threads = 1024;
constexpr std::int64_t max_experts = 8192;  // shared memory has two counts for each

ArrayView as_words(ArrayView matrix) {
  const int in_word = 4 / size_of(std::exchange(matrix.dtype, DType::uint32));
  matrix.shape[1] /= in_word;
  matrix.strides = {matrix.strides[0] / in_word, 1};
  return matrix;
}

Request sorting_request(const PackedWeight& weight, DType ids, int threads, int batch, int terms, bool has_scales) {
  lang::Constants constants{{"ids.dtype", ids},
                            {"form.threads", threads},
                            {"form.thread_experts", ceil_div(weight.shape[0] + 1, threads)},
                            {"form.batch", batch},
                            {"form.terms", terms}};
  if (!has_scales) constants.insert({{"scales", {}}, {"sorted_scales", {}}});
  return {"moe.cuda_routing", "sort_pairs", std::move(constants)};
}

Request combining_request(DType parts, const EpilogueForm& epilogue, DType ids, std::optional<DType> weights, int terms,
                          int width) {
  lang::Constants constants{{"parts.dtype", parts},
                            {"ids.dtype", ids},
                            optional_tensor("weights", weights),
                            {"terms", terms},
                            {"width", width}};
  constants.merge(constants_of(epilogue));
  return {"moe.cuda_routing", "combine", std::move(constants)};
}

GpuPlan chosen_experts_plan(const PackedWeight& weight, ExpertsLoad load, const GpuOperands& operands, DType ids) {
  return plan_at_hand(*weight.device, experts_question(weight, load, operands, ids));
}

// What one launch multiplies, how it finds its pairs, and where its results go.
struct Product {
  GpuPlan plan;
  ArrayView x;
  ArrayView y;      // [terms of the weights, pairs, N]
  Epilogue common;  // but for y
  bool batch_invariant;
  bool requantized = false;
  std::optional<ArrayView> ids = {};
  std::optional<ArrayView> order = {};
  std::optional<ArrayView> expert_blocks = {};

  [[nodiscard]] Epilogue epilogue(int term) const {
    Epilogue of_term = common;
    of_term.y = reshaped(slice(y, term, 1), {y.shape[1], y.shape[2]});
    return of_term;
  }

  [[nodiscard]] GpuOperands operands(int term) const {
    const Epilogue of_term = epilogue(term);
    return {.x = x.dtype,
            .epilogue = of_term.form(),
            .chunked_y = size_of(y.dtype) == 2 && is_chunked(of_term.y),
            .term = y.shape[0] > 1 ? std::optional(term) : std::nullopt,
            .batch_invariant = batch_invariant,
            .requantized = requantized};
  }
};

void sort_pairs(LaunchList& list, const ExpertsCall& call, Product& product, int terms) {
  const PackedWeight& weight = *call.weight;
  const std::int64_t pairs = call.pairs() * terms;
  const std::int64_t tokens = product.plan.tokens;
  product.expert_blocks = list.workspace(DType::int32, {1 + std::min(pairs, pairs / tokens + weight.shape[0] + 1), 4});
  product.order = list.workspace(DType::int32, {pairs});
  const ArrayView x = std::exchange(product.x, list.workspace(product.x.dtype, {pairs, product.x.shape[1]}));
  const std::optional<ArrayView> scales = product.common.x_scales;
  if (scales) product.common.x_scales = list.workspace(DType::float32, {pairs});
  const int threads = call.pairs() > 2 * many_threads ? many_threads : few_threads;
  const int batch = call.pairs() > few_threads ? 8 : 1;
  const std::int64_t blocks = std::min<std::int64_t>(ceil_div(call.pairs(), threads / 32), weight.facts.processors - 1);
  Launch& launch = list.add(weight.kernel(sorting_request, call.ids.dtype, threads, batch, terms, scales.has_value()),
                            call.ids, as_words(x), product.order, as_words(product.x), scales, product.common.x_scales,
                            product.expert_blocks, weight.shape[0], blocks, tokens);
  // It starts as the kernel before ends. Its blocks would all crowd on the first multiprocessors to come free.
  launch.occupancy = Occupancy::under_half;
}

void multiply(LaunchList& list, const PackedWeight& weight, const PackedWeight::Expert& arrays,
              const Product& product) {
  for (int term = 0; term < product.y.shape[0]; ++term) {
    const DType ids = dtype_of(product.ids).value_or(DType::int32);
    Launch& launch = list.add(weight.kernel(experts_request, product.plan, product.operands(term), ids), product.x,
                              weight.fields(arrays), product.ids, product.order, product.expert_blocks, weight.slots,
                              product.epilogue(term).fields(weight.scheme.columns));
    if (product.plan.has_ring()) add_ring_arguments(launch, weight, product.x.dtype);
  }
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
void multiply_apart(const ExpertsCall& call, const Product& whole, Stream stream) {
  const PackedWeight& weight = *call.weight;
  const GpuPlan& plan = whole.plan;
  const Routing routing(call, stream);
  const std::int64_t terms = whole.y.shape[1] / call.pairs();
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
    LaunchList list;
    Product part = whole;
    if (whole.common.bias) part.common.bias = slice(*whole.common.bias, expert, 1);
    if (is_direct(plan)) {
      part.ids = reshaped(slice(table.view, 1, 1), {1, 1});  // the first expert block's expert, 0
      for (const std::int64_t pair : routing.pairs[expert]) {
        part.x = slice(whole.x, pair * whole.x.shape[0] / call.pairs(), 1);
        part.y = slice(reshaped(whole.y, {call.pairs(), 1, whole.y.shape[2]}), pair, 1);
        multiply(list, weight, weight.expert(expert), part);
      }
    } else {
      part.expert_blocks = slice(table.view, heads[expert], 1 + rows[heads[expert]].expert_or_count);
      multiply(list, weight, weight.expert(expert), part);
    }
    bound_to(*weight.device, std::move(list))(stream);
  });
}

void add_multiply_apart(LaunchList& list, const ExpertsCall& call, const Product& product) {
  list.add(
      [call, placed = product](std::span<const ArrayView> arrays, Stream stream) mutable {
        std::tie(placed.x, placed.y) = std::pair(arrays[0], arrays[1]);
        if (placed.order) placed.order = arrays[2];
        if (placed.common.x_scales) placed.common.x_scales = arrays[3];
        multiply_apart(call, placed, stream);
      },
      product.x, product.y, product.order.value_or(call.ids), product.common.x_scales.value_or(call.ids));
}

void combine(LaunchList& list, const ExpertsCall& call, const ArrayView& parts, int terms) {
  const int width = terms == 1 && size_of(parts.dtype) == 2 && is_chunked(call.y) ? 8 : 1;
  const Epilogue epilogue{call.y, terms > 1 ? call.bias : std::nullopt};
  list.add(call.weight->kernel(combining_request, parts.dtype, epilogue.form(), call.ids.dtype,
                               dtype_of(call.routing_weights), terms, width),
           parts, call.ids, call.routing_weights, epilogue.fields(call.weight->scheme.columns),
           call.pairs() / call.y.shape[0]);
}

// The terms of a float32 x are added up only after the matmul, which is too late for its epilogue.
void add_gated_apart(LaunchList& list, const ExpertsCall& call) {
  ExpertsCall plain = call;
  plain.inner = {.choose = call.inner.choose, .batch_invariant = call.inner.batch_invariant};
  plain.y = list.workspace(DType::float32, {call.pairs(), call.weight->rows()});
  add_cuda_experts(list, plain);
  ArrayView gates = column_slice(plain.y, 0, call.y.shape[1]);
  ArrayView ups = column_slice(plain.y, 1, call.y.shape[1]);
  gates.strides[1] = ups.strides[1] = 2;
  add_gating(list, gates, ups, call.y, call.inner.activation);
}

}  // namespace

void add_cuda_experts(LaunchList& list, const ExpertsCall& call) {
  const PackedWeight& weight = *call.weight;
  if (weight.shape[0] > max_experts)
    throw value_error("the stack has {} experts, but CUDA takes up to {}", weight.shape[0], max_experts);
  const int terms = call.activations ? 1 : terms_of_x(weight.scheme.format, call.x.dtype);
  if (terms > 1 && call.inner.gated) return add_gated_apart(list, call);
  const std::vector<ArrayView> xs = as_matrices(call.x);
  const bool in_place = terms == 1 && xs.size() == 1 && !weight.packing.reordered && is_chunked(xs[0]);
  const bool in_parts = terms > 1 || call.routing_weights;
  const Shape shape{terms > 1 ? terms_of_weights(weight.scheme.format) : 1, call.pairs() * terms, call.y.shape[1]};
  Product product{{},
                  in_place || call.activations ? xs[0] : staged(list, weight, xs, terms),
                  in_parts ? list.workspace(terms > 1 ? DType::float32 : call.y.dtype, shape) : reshaped(call.y, shape),
                  call.epilogue({}, terms == 1 ? call.bias : std::nullopt),
                  call.inner.batch_invariant};

  const ExpertsLoad load(weight, shape[1], terms > 1 || call.inner.batch_invariant || call.activations);
  if (call.activations) {
    const MatmulCall rounding{.weight = &weight,
                              .xs = xs,
                              .epilogues = {product.epilogue(0)},
                              .activations = call.activations,
                              .batch_invariant = call.inner.batch_invariant};
    const LevelsForm form = levels_form(rounding, load.width);
    std::tie(product.x, product.common.x_scales) = quantized(list, rounding, form.dtype);
    product.requantized = form.requantized;
  }
  const GpuOperands operands = product.operands(0);
  product.plan = call.inner.choose ? call.inner.choose(experts_question(weight, load, operands, call.ids.dtype))
                                   : weight.cached(chosen_experts_plan, load, operands, call.ids.dtype);
  if (is_direct(product.plan)) {
    product.ids = call.ids;
  } else {
    sort_pairs(list, call, product, terms);
  }
  weight.has_experts_apart() ? add_multiply_apart(list, call, product)
                             : multiply(list, weight, weight.all_experts(), product);
  if (in_parts) combine(list, call, product.y, terms);
}

}  // namespace bitlathe

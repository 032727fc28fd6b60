#include "ops/moe/experts.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/dispatches.hpp"
#include "ops/matmul/matmul.hpp"
#include "runtime/arrays.hpp"
#include "weights/residency.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t max_pairs = 1 << 26;
constexpr std::int64_t max_top_k = 4096;

ArrayView checked_ids(const ArrayView& given, const Device::Facts& device) {
  ArrayView ids = checked_indices("expert_ids", given, device);
  if (ids.shape.size() != 2 || ids.shape[1] < 1 || ids.shape[1] > max_top_k || element_count(ids.shape) > max_pairs) {
    throw value_error("expert_ids has shape {}, but must be [tokens, top_k] with top_k up to {} and up to {} elements",
                      bracketed(ids.shape), max_top_k, max_pairs);
  }
  return ids;
}

std::optional<ArrayView> shaped(std::string_view name, const std::optional<ArrayView>& given,
                                const Device::Facts& device, const Shape& shape) {
  if (!given) return std::nullopt;
  if (given->shape != shape)
    throw value_error("{} has shape {} but must have {}", name, bracketed(given->shape), bracketed(shape));
  return operand(name, *given, device);
}

}  // namespace

double entry_of(const ArrayView& matrix, std::int64_t number) {
  const std::int64_t column = number % matrix.shape[1];
  return load_number(row_address(matrix, number / matrix.shape[1]) + column * matrix.strides[1] * size_of(matrix.dtype),
                     matrix.dtype);
}

Routing::Routing(const ExpertsCall& call, Stream stream) : pairs(call.weight->shape[0]), places(call.pairs()) {
  const std::int64_t experts = std::ssize(pairs);
  const Array copy = on_host(*call.weight->device, call.ids, stream);
  const ArrayView& ids = copy.view;
  for (std::int64_t pair = 0; pair < element_count(ids.shape); ++pair) {
    const double id = entry_of(ids, pair);
    if (id < 0 || id >= static_cast<double>(experts)) {
      throw value_error("expert_ids[{}, {}] is {}, but the experts are 0 to {}", pair / ids.shape[1],
                        pair % ids.shape[1], id, experts - 1);
    }
    pairs[static_cast<std::size_t>(id)].push_back(pair);
  }
  std::int32_t next = 0;
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    starts.push_back(next);
    for (const std::int64_t pair : pairs[expert]) places[pair] = next++;
    if (!pairs[expert].empty()) chosen.push_back(expert);
  }
}

void multiply_each(const ExpertsCall& call, const Routing& routing, const ArrayView& rows, const ArrayView& parts,
                   Stream stream) {
  hold_each(*call.weight, routing.chosen, stream, [&](std::int64_t expert) {
    const auto [first, count] = std::pair(routing.starts[expert], std::ssize(routing.pairs[expert]));
    LaunchList list;
    add_matmul(list,
               {.weight = call.weight,
                .xs = {slice(rows, first, count)},
                .epilogues = {call.epilogue(slice(parts, first, count),
                                            call.bias ? std::optional(slice(*call.bias, expert, 1)) : std::nullopt)},
                .activations = call.activations,
                .batch_invariant = call.inner.batch_invariant,
                .expert = expert});
    bound_to(*call.weight->device, std::move(list))(stream);
  });
}

LaunchList experts_launches(const ArrayView& given_x, const Weight& w, const ArrayView& expert_ids,
                            const ArrayView& out, const ExpertsOptions& options, const InnerExpertsOptions& inner) {
  const PackedWeight& weight = w.packed();
  const Device::Facts& device = weight.facts;
  if (weight.shape.size() != 3)
    throw value_error("experts takes a weight [E, N, K], but this one has shape {}", bracketed(weight.shape));
  const ArrayView x = operand("x", given_x, device);
  const ArrayView ids = checked_ids(expert_ids, device);
  const std::int64_t tokens = ids.shape[0];
  const std::int64_t top_k = ids.shape[1];
  const std::int64_t columns = weight.scheme.columns;
  if (x.shape != Shape{tokens, columns} && x.shape != Shape{tokens, top_k, columns}) {
    throw value_error(
        "x has shape {}, but expert_ids of shape {} and a weight with K = {} need [{}, {}] or [{}, {}, {}]",
        bracketed(x.shape), bracketed(ids.shape), columns, tokens, columns, tokens, top_k, columns);
  }
  const bool on_gpu = device.target.family == Family::cuda;
  if (options.activations && options.activations != Activations::int8)
    throw value_error("experts take activations='int8', and no other kind");
  const std::int64_t rows = weight.rows() / (inner.gated ? 2 : 1);
  const Shape shape = options.routing_weights ? Shape{tokens, rows} : Shape{tokens, top_k, rows};
  const ExpertsCall call{&weight,
                         x,
                         ids,
                         shaped("routing_weights", options.routing_weights, device, ids.shape),
                         shaped("bias", options.bias, device, {weight.shape[0], weight.rows()}),
                         reshaped({out.data, out.dtype, {}, {}, device.memory}, {element_count(shape) / rows, rows}),
                         options.activations,
                         inner};
  const ArrayView y = shaped("out", out, device, shape).value_or(out);
  if (tokens == 0) return {};
  if (!elements_are_distinct(y) || !std::ranges::is_sorted(y.strides, std::greater()) ||
      extent_of(y).end != bytes_of(y))
    throw value_error("out has strides {} but must be contiguous", bracketed(y.strides));
  for (const std::optional<ArrayView>& input : {{x}, {ids}, call.routing_weights, call.bias}) {
    if (input && extents_overlap(*input, y)) throw value_error("out shares its memory with another argument");
  }
  const auto add = on_gpu                                ? add_cuda_experts
                   : device.target.family == Family::cpu ? add_cpu_experts
                                                         : add_portable_experts;
  return while_resident(w, [add, call](LaunchList& list) { add(list, call); });
}

void experts(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options, const GpuPlan* plan) {
  const PackedWeight& weight = w.packed();
  LaunchList list = experts_launches(x, w, expert_ids, out, options, {chooser_of(plan)});
  if (list.launches.empty()) return;
  if (queue::is_recording()) return record_experts(x, w, expert_ids, out, options);
  if (weight.has_experts_apart()) weight.blocks[0]->store->refuse_capture(*weight.blocks[0], options.stream);
  run_once(w, std::move(list), options.stream);
}

void experts(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options) {
  experts(x, w, expert_ids, out, options, nullptr);
}

}  // namespace bitlathe

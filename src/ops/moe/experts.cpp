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

ArrayView checked_ids(const ArrayView& given, const Device& device) {
  ArrayView ids = checked("expert_ids", given);
  if (ids.device != device.facts.memory)
    throw value_error("expert_ids is on {} but the weight is on {}; move one of them", ids.device, device.facts.name);
  if (ids.dtype != DType::int32 && ids.dtype != DType::int64)
    throw type_error("expert_ids is {} but must be int32 or int64", name_of(ids.dtype));
  if (ids.shape.size() != 2 || ids.shape[1] < 1 || ids.shape[1] > max_top_k || element_count(ids.shape) > max_pairs) {
    throw value_error("expert_ids has shape {}, but must be [tokens, top_k] with top_k up to {} and up to {} elements",
                      bracketed(ids.shape), max_top_k, max_pairs);
  }
  return ids;
}

std::optional<ArrayView> shaped(std::string_view name, const std::optional<ArrayView>& given, const Device& device,
                                const Shape& shape) {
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

Routing::Routing(const ExpertsCall& call) : pairs(call.weight->shape[0]), places(call.pairs()) {
  const std::int64_t experts = std::ssize(pairs);
  const Array copy = on_host(call.ids, call.options->stream);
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

std::optional<ArrayView> ExpertsCall::bias_of(std::int64_t expert) const {
  if (!bias) return std::nullopt;
  return ArrayView{slice(*bias, expert, 1).data, bias->dtype, {bias->shape[1]}, {bias->strides[1]}, bias->device};
}

void experts(const ArrayView& given_x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options, const GpuPlan* plan) {
  const PackedWeight& weight = w.packed();
  const Device& device = *weight.device;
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
  const bool on_gpu = device.facts.target.family == Family::cuda;
  if (options.activations && (on_gpu || options.activations != Activations::int8))
    throw value_error("experts take activations='int8' on any device but CUDA, and no other kind");
  const std::int64_t rows = weight.rows();
  const Shape shape = options.routing_weights ? Shape{tokens, rows} : Shape{tokens, top_k, rows};
  const ExpertsCall call{&weight,
                         x,
                         ids,
                         shaped("routing_weights", options.routing_weights, device, ids.shape),
                         shaped("bias", options.bias, device, {weight.shape[0], rows}),
                         view_on(device, out.data, out.dtype, {element_count(shape) / rows, rows}),
                         &options};
  const ArrayView y = shaped("out", out, device, shape).value_or(out);
  if (tokens == 0) return;
  if (!elements_are_distinct(y) || !std::ranges::is_sorted(y.strides, std::greater()) ||
      extent_of(y).end != bytes_of(y))
    throw value_error("out has strides {} but must be contiguous", bracketed(y.strides));
  for (const std::optional<ArrayView>& input : {{x}, {ids}, call.routing_weights, call.bias}) {
    if (input && extents_overlap(*input, y)) throw value_error("out shares its memory with another argument");
  }
  if (queue::is_recording()) return record_experts(call, w, y);
  std::optional<Hold> hold;
  if (!weight.has_experts_apart()) {
    hold.emplace(weight, 0, options.stream);
  } else {
    weight.blocks[0]->store->refuse_capture(*weight.blocks[0], options.stream);
  }
  if (on_gpu) return experts_on_gpu(call, plan);
  device.facts.target.family == Family::cpu ? experts_on_cpu(call) : experts_portably(call);
}

void experts(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options) {
  experts(x, w, expert_ids, out, options, nullptr);
}

}  // namespace bitlathe

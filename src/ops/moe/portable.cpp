// A mixture of experts on any GPU but CUDA's: the host sorts the pairs, and each expert that has some gets a matmul.
#include "base/types/array_view.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

Request portable_sorting_request(DType x) {
  return {"moe.portable_routing", "sort_pairs", {{"x.dtype", x}, {"rows.dtype", x}}};
}

Request portable_combining_request(DType y, std::optional<DType> weights) {
  return {"moe.portable_routing", "combine", {{"y.dtype", y}, optional_tensor("weights", weights)}};
}

}  // namespace

void add_portable_experts(LaunchList& list, const ExpertsCall& call) {
  const PackedWeight& weight = *call.weight;
  const auto routing = std::make_shared<std::vector<Routing>>();  // of the run that is under way
  const ArrayView places = list.workspace(DType::int32, call.ids.shape);
  list.add(
      [call, routing](std::span<const ArrayView> arrays, Stream stream) {
        routing->assign(1, Routing(call, stream));
        call.weight->device->upload(arrays[0].data, routing->front().places.data(), bytes_of(arrays[0]), stream);
      },
      places);

  ArrayView x = call.x;
  if (x.shape.size() == 2) {
    x.shape.insert(x.shape.begin() + 1, call.ids.shape[1]);
    x.strides.insert(x.strides.begin() + 1, 0);
  }
  const ArrayView rows = list.workspace(x.dtype, {call.pairs(), x.shape.back()});
  list.add(weight.kernel(portable_sorting_request, x.dtype), x, places, rows);

  const ArrayView parts = list.workspace(DType::float32, {call.pairs(), call.y.shape[1]});
  list.add([call, routing](std::span<const ArrayView> arrays,
                           Stream stream) { multiply_each(call, routing->front(), arrays[0], arrays[1], stream); },
           rows, parts);

  const std::int64_t results = call.y.shape[0];
  list.add(weight.kernel(portable_combining_request, call.y.dtype, dtype_of(call.routing_weights)), parts,
           reshaped(places, {results, call.pairs() / results}), call.routing_weights, Argument::output(call.y));
}

}  // namespace bitlathe

// A mixture of experts on any GPU but CUDA's: the host sorts the pairs, and each expert that has some gets a matmul.
#include "base/types/array_view.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/arrays.hpp"
#include "weights/residency.hpp"

namespace bitlathe {

void experts_portably(const ExpertsCall& call) {
  const PackedWeight& weight = *call.weight;
  Device& device = *weight.device;
  const Stream stream = call.options->stream;
  const Routing routing(call);
  Array places = scratch_array(device, DType::int32, call.ids.shape, stream);
  device.upload(places.view.data, routing.places.data(), bytes_of(places.view), stream);

  ArrayView x = call.x;
  if (x.shape.size() == 2) {
    x.shape.insert(x.shape.begin() + 1, call.ids.shape[1]);
    x.strides.insert(x.strides.begin() + 1, 0);
  }
  const Array rows = scratch_array(device, x.dtype, {call.pairs(), x.shape.back()}, stream);
  device.executable({"moe.portable_routing", "sort_pairs", {{"x.dtype", x.dtype}, {"rows.dtype", x.dtype}}})
      .run({x, places.view, rows.view}, stream);

  const Array parts = scratch_array(device, DType::float32, {call.pairs(), weight.rows()}, stream);
  const MatmulOptions options{.activations = call.options->activations, .stream = stream};
  hold_each(weight, routing.chosen, stream, [&](std::int64_t expert) {
    const auto [first, count] = std::pair(routing.starts[expert], std::ssize(routing.pairs[expert]));
    const std::array views{slice(rows.view, first, count), slice(parts.view, first, count)};
    run_matmul({{views.data(), 1}, {&views[1], 1}, count, &weight, call.bias_of(expert), {}, &options, false, expert});
  });

  const lang::Constants constants{{"y.dtype", call.y.dtype},
                                  optional_tensor("weights", dtype_of(call.routing_weights))};
  const std::int64_t results = call.y.shape[0];
  device.executable({"moe.portable_routing", "combine", constants})
      .run({parts.view, view_on(device, places.view.data, DType::int32, {results, call.pairs() / results}),
            call.routing_weights, Argument::output(call.y)},
           stream);
}

}  // namespace bitlathe

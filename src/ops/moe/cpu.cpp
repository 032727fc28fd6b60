#include <algorithm>
#include <cstring>

#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "weights/residency.hpp"

namespace bitlathe {
namespace {

Array rows_for(const ExpertsCall& call, const ArrayView& x, const std::vector<std::int64_t>& pairs) {
  const std::int64_t size = x.shape.back() * size_of(x.dtype);
  Array rows = host_array(x.dtype, {std::ssize(pairs), x.shape.back()});
  for (auto* next = static_cast<std::byte*>(rows.view.data); const std::int64_t pair : pairs) {
    std::memcpy(next, row_address(x, x.shape.size() == 3 ? pair : pair / call.ids.shape[1]), size);
    next += size;
  }
  return rows;
}

}  // namespace

// Each expert's matmul has all the threads. Its results lie together, until they are added up.
void experts_on_cpu(const ExpertsCall& call) {
  const PackedWeight& weight = *call.weight;
  const std::int64_t rows = weight.rows();
  const Array x = call.x.strides.back() == 1 ? Array{call.x, nullptr} : dense_copy(call.x);
  const Array parts = new_array(*weight.device, DType::float32, {call.pairs(), rows});
  const MatmulOptions options{.activations = call.options->activations};
  const Routing routing(call);
  hold_each(weight, routing.chosen, nullptr, [&](std::int64_t expert) {
    const std::vector<std::int64_t>& pairs = routing.pairs[expert];
    const Array own = rows_for(call, x.view, pairs);
    const ArrayView sums = slice(parts.view, routing.starts[expert], std::ssize(pairs));
    matmul_on_cpu({{&own.view, 1},
                   {&sums, 1},
                   sums.shape[0],
                   &weight,
                   call.bias_of(expert),
                   std::nullopt,
                   &options,
                   false,
                   expert});
  });
  const std::int64_t addends = call.pairs() / call.y.shape[0];
  const Array totals = new_array(*weight.device, DType::float32, call.y.shape);
  cpu::parallel_for(call.y.shape[0], [&](std::int64_t row) {
    float* total = static_cast<float*>(totals.view.data) + row * rows;
    std::fill_n(total, rows, 0.0F);
    for (std::int64_t pair = row * addends; pair < (row + 1) * addends; ++pair) {
      const float* part = static_cast<const float*>(parts.view.data) + routing.places[pair] * rows;
      const float factor = call.routing_weights ? static_cast<float>(entry_of(*call.routing_weights, pair)) : 1;
      for (std::int64_t i = 0; i < rows; ++i) total[i] += factor * part[i];
    }
  });
  narrow_on_cpu(weight, totals.view, call.y);
}

}  // namespace bitlathe

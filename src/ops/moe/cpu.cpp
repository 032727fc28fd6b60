#include <algorithm>
#include <cstring>

#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe {
namespace {

void sort_rows(const ExpertsCall& call, const Routing& routing, const ArrayView& rows) {
  const Array x = call.x.strides.back() == 1 ? Array{call.x, nullptr} : dense_copy(call.x);
  const std::int64_t size = rows.shape[1] * size_of(rows.dtype);
  cpu::parallel_for(call.pairs(), [&](std::int64_t pair) {
    std::memcpy(static_cast<std::byte*>(rows.data) + routing.places[pair] * size,
                row_address(x.view, x.view.shape.size() == 3 ? pair : pair / call.ids.shape[1]), size);
  });
}

void combine(const ExpertsCall& call, const Routing& routing, const ArrayView& parts, const ArrayView& totals) {
  const std::int64_t addends = call.pairs() / totals.shape[0];
  const std::int64_t length = totals.shape[1];
  cpu::parallel_for(totals.shape[0], [&](std::int64_t row) {
    float* total = static_cast<float*>(totals.data) + row * length;
    std::fill_n(total, length, 0.0F);
    for (std::int64_t pair = row * addends; pair < (row + 1) * addends; ++pair) {
      const float* part = static_cast<const float*>(parts.data) + routing.places[pair] * length;
      const float factor = call.routing_weights ? static_cast<float>(entry_of(*call.routing_weights, pair)) : 1;
      for (std::int64_t i = 0; i < length; ++i) total[i] += factor * part[i];
    }
  });
}

}  // namespace

// Each expert's matmul has all the threads. Its results lie together, until they are added up.
void add_cpu_experts(LaunchList& list, const ExpertsCall& call) {
  const ArrayView totals = list.workspace(DType::float32, call.y.shape);
  list.add(
      [call](std::span<const ArrayView> arrays, Stream stream) {
        const Routing routing(call, stream);
        sort_rows(call, routing, arrays[0]);
        multiply_each(call, routing, arrays[0], arrays[1], stream);
        combine(call, routing, arrays[1], arrays[2]);
      },
      list.workspace(call.x.dtype, {call.pairs(), call.x.shape.back()}),
      list.workspace(DType::float32, {call.pairs(), call.y.shape[1]}), totals);
  list.add(call.weight->kernel(cpu_convert_request, DType::float32, call.y.dtype), totals, call.y);
}

}  // namespace bitlathe

#include <algorithm>

#include "ops/arrays.hpp"
#include "ops/matmul.hpp"
#include "ops/requests.hpp"
#include "support/error.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t max_tokens = 1 << 30;
constexpr std::uint64_t gather_variant = ~std::uint64_t{0};

// The kernels fetch x in aligned chunks of eight elements.
bool can_read_in_place(const MatmulCall& call) {
  const ArrayView& x = call.xs[0];
  return call.xs.size() == 1 && !call.overlapping && !call.weight->packing.reordered && x.shape[1] % 8 == 0 &&
         x.strides[1] == 1 && x.strides[0] % 8 == 0 && reinterpret_cast<std::uintptr_t>(x.data) % 16 == 0;
}

Array staged(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  Array copy =
      scratch_array(*weight.device, DType::uint16, {call.tokens, weight.columns.shape[0]}, call.options->stream);
  const Executable& gather = weight.executable(gather_variant, [] { return Request{"gpu_matmul", "gather"}; });
  std::int64_t first = 0;
  for (ArrayView x : call.xs) {
    x.dtype = DType::uint16;
    gather.run({x, weight.columns, slice(copy.view, first, x.shape[0])}, call.options->stream);
    first += x.shape[0];
  }
  copy.view.dtype = call.xs[0].dtype;
  return copy;
}

const Executable& kernel_for(const MatmulCall& call, const ArrayView& y, const GpuPlan* given) {
  const PackedWeight& weight = *call.weight;
  const DType x = call.xs[0].dtype;
  const std::optional<DType> bias = call.bias ? std::optional(call.bias->dtype) : std::nullopt;
  const auto request = [&](const GpuPlan& plan) {
    return gpu_matmul_request(weight.scheme, weight.packing, plan, x, bias, y.dtype);
  };
  if (given != nullptr) return weight.device->executable(request(*given));
  std::uint64_t variant = 2 * segment_of(y.shape[0]) + (call.options->batch_invariant ? 1 : 0);
  for (const DType dtype : {x, y.dtype, bias.value_or(DType::boolean)})
    variant = variant << 8 | static_cast<std::uint64_t>(dtype);
  return weight.executable(variant,
                           [&] { return request(gpu_plans(weight, y.shape[0], call.options->batch_invariant).at(0)); });
}

}  // namespace

std::vector<GpuPlan> gpu_plans(const PackedWeight& weight, std::int64_t tokens, bool batch_invariant) {
  const Device::Facts& facts = weight.device->facts;
  return gpu_plans(weight.packing, weight.rows(), segment_of(tokens), batch_invariant, facts.target, facts.processors);
}

void matmul_on_gpu(const MatmulCall& call, const GpuPlan* plan) {
  if (call.tokens > max_tokens) throw value_error("x has {} rows, but a GPU takes at most {}", call.tokens, max_tokens);
  const PackedWeight& weight = *call.weight;
  const Array x = can_read_in_place(call) ? Array{call.xs[0], nullptr} : staged(call);
  std::int64_t first = 0;
  for (const ArrayView& y : call.ys) {
    kernel_for(call, y, plan)
        .run({slice(x.view, first, y.shape[0]),
              {weight.words, true},
              {weight.records, true},
              {weight.global_scales, true},
              call.bias ? Argument(*call.bias) : Argument(),
              y},
             call.options->stream);
    first += y.shape[0];
  }
}

}  // namespace bitlathe

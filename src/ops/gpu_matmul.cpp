#include <algorithm>

#include "ops/arrays.hpp"
#include "ops/matmul.hpp"
#include "ops/requests.hpp"
#include "support/error.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t max_tokens = 1 << 30;
constexpr std::uint64_t gather_variant = ~std::uint64_t{0};

// Whether a matrix of 16-bit numbers has separate rows of whole, aligned 16-byte chunks.
bool is_chunked(const ArrayView& matrix) {
  const bool rows_fit = matrix.shape[0] == 1 || (matrix.strides[0] % 8 == 0 && matrix.strides[0] >= matrix.shape[1]);
  return rows_fit && matrix.shape[1] % 8 == 0 && matrix.strides[1] == 1 && reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0;
}

bool can_read_in_place(const MatmulCall& call) {
  return call.xs.size() == 1 && !call.overlapping && !call.weight->packing.reordered && is_chunked(call.xs[0]);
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
    return gpu_matmul_request(weight.scheme, weight.packing, plan, {x, bias, y.dtype, y.dtype != DType::float32 && is_chunked(y)});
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
    const Executable& kernel = kernel_for(call, y, plan);
    const ArrayView rows = slice(x.view, first, y.shape[0]);
    const std::array<Argument, 8> arguments{rows, {weight.words, true}, {weight.records, true}, {weight.global_scales, true},
        call.bias ? Argument(*call.bias) : Argument(), y, 1.0, std::int64_t{weight.device->facts.processors}};
    kernel.run(std::span(arguments).first(kernel.kernel().parameters.size()), call.options->stream);
    first += y.shape[0];
  }
}

}  // namespace bitlathe

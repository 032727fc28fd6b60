// The launches of kernels/matmul/portable/fma.py.
#include <algorithm>
#include <bit>

#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

constexpr int tokens_together = 4;
constexpr std::int64_t most_parts = 64;

// On a CPU one thread takes all of K. A GPU needs many more.
int parts_for(const PackedWeight& weight) {
  if (weight.device->facts.target.has("on_cpu")) return 1;
  return static_cast<int>(std::bit_floor<std::uint64_t>(std::min(weight.packing.k_tiles, most_parts)));
}

Request fma_prepare_request(DType x, int limit) {
  return {"matmul.portable.fma", "prepare", {{"x.dtype", x}, {"limit", limit}, {"x.aligned", false}}};
}

Request fma_request(const PackedWeight& weight, int tokens) {
  return portable_matmul_request(weight.scheme, weight.packing, tokens, parts_for(weight));
}

bool suits_the_kernel(std::span<const ArrayView> matrices, std::int64_t columns) {
  const ArrayView& first = matrices[0];
  return matrices.size() == 1 && first.dtype == DType::float32 && first.shape[1] == columns && is_chunked(first);
}

// In float32, and in the order of the packed columns.
Array prepared_x(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const int limit = call.options->activations ? 127 : 0;
  if (limit == 0 && !weight.packing.reordered && !call.overlapping &&
      suits_the_kernel(call.xs, weight.columns.shape[0]))
    return {call.xs[0], nullptr};
  const Stream stream = call.options->stream;
  Array staged = scratch_array(*weight.device, DType::float32, {call.tokens, weight.columns.shape[0]}, stream);
  for (std::int64_t first = 0; const ArrayView& x : call.xs) {
    weight.kernel(fma_prepare_request, x.dtype, limit)
        .run({x, weight.columns, slice(staged.view, first, x.shape[0])}, stream);
    first += x.shape[0];
  }
  return staged;
}

void multiply_portably(const MatmulCall& call, const ArrayView& sums) {
  const PackedWeight& weight = *call.weight;
  const PackedWeight::Expert own = weight.expert(call.expert);
  const int tokens = call.tokens == 1 ? 1 : tokens_together;
  weight.kernel(fma_request, tokens)
      .run({prepared_x(call).view, own.words, own.scale_blocks, own.global_scales, weight.values,
            Argument::output(sums)},
           call.options->stream);
}

}  // namespace

void matmul_portably(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const std::int64_t rows = weight.tile_of(weight.rows()) * tile_rows;
  if (!call.bias && suits_the_kernel(call.ys, rows)) return multiply_portably(call, call.ys[0]);
  const Array sums = scratch_array(*weight.device, DType::float32, {call.tokens, rows}, call.options->stream);
  multiply_portably(call, sums.view);
  for (std::int64_t first = 0; const ArrayView& y : call.ys) {
    const ArrayView parts =
        view_on(*weight.device, slice(sums.view, first, 1).data, DType::float32, {1, y.shape[0], 1, rows});
    add_terms(call, parts, call.bias, y);
    first += y.shape[0];
  }
}

}  // namespace bitlathe

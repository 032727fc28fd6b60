// The launches of kernels/portable_matmul.py.
#include <algorithm>
#include <bit>

#include "ops/arrays.hpp"
#include "ops/gpu_operands.hpp"
#include "ops/matmul.hpp"
#include "ops/requests.hpp"

namespace bitlathe {
namespace {

enum class PortableStage : std::uint8_t { prepare, multiply, finish };

constexpr int tokens_together = 4;
constexpr std::int64_t most_parts = 64;

// On a CPU one thread takes all of K. A GPU needs many more.
int parts_for(const PackedWeight& weight) {
  if (weight.device->facts.target.has("on_cpu")) return 1;
  return static_cast<int>(std::bit_floor<std::uint64_t>(std::min(weight.packing.k_tiles, most_parts)));
}

}  // namespace

void matmul_portably(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const Stream stream = call.options->stream;
  const Array staged = scratch_array(*weight.device, DType::float32, {call.tokens, weight.columns.shape[0]}, stream);
  const int limit = call.options->activations ? 127 : 0;
  for (std::int64_t first = 0; const ArrayView& x : call.xs) {
    const auto request = [&] {
      return Request{"portable_matmul", "prepare", {{"x.dtype", x.dtype}, {"limit", limit}, {"x.aligned", false}}};
    };
    weight.executable(variant(PortableStage::prepare, x.dtype, limit), request)
        .run({x, weight.columns, slice(staged.view, first, x.shape[0])}, stream);
    first += x.shape[0];
  }
  const std::int64_t rows = weight.tile_of(weight.rows()) * tile_rows;
  const Array sums = scratch_array(*weight.device, DType::float32, {call.tokens, rows}, stream);
  const PackedWeight::Expert own = weight.expert(call.expert);
  const int tokens = call.tokens == 1 ? 1 : tokens_together;
  weight
      .executable(variant(PortableStage::multiply, tokens),
                  [&] { return portable_matmul_request(weight.scheme, weight.packing, tokens, parts_for(weight)); })
      .run({staged.view, own.words, own.records, own.global_scales, weight.values, sums.view}, stream);
  for (std::int64_t first = 0; const ArrayView& y : call.ys) {
    const GpuOperands operands{DType::float32, dtype_of(call.bias), y.dtype};
    const ArrayView part = slice(sums.view, first, y.shape[0]);
    weight
        .executable(variant(PortableStage::finish, y.dtype, operands.bias.value_or(absent)),
                    [&] { return Request{"gpu_staging", "add_terms", output_constants(operands)}; })
        .run({view_on(*weight.device, part.data, part.dtype, {1, part.shape[0], 1, rows}), call.bias,
              Argument::output(y)},
             stream);
    first += y.shape[0];
  }
}

}  // namespace bitlathe

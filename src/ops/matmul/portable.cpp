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
  if (weight.facts.target.has("on_cpu")) return 1;
  return static_cast<int>(std::bit_floor<std::uint64_t>(std::min(weight.packing.k_tiles, most_parts)));
}

Request fma_prepare_request(DType x, int limit) {
  return {"matmul.portable.fma",
          "prepare",
          {{"x.dtype", x}, {"limit", limit}, {"x.aligned", false}, {"columns.aligned", false}}};
}

Request fma_request(const PackedWeight& weight, int tokens, const EpilogueForm& epilogue) {
  return portable_matmul_request(weight.scheme, weight.packing, tokens, parts_for(weight), epilogue);
}

bool suits_the_kernel(std::span<const ArrayView> matrices, std::int64_t columns) {
  const ArrayView& first = matrices[0];
  return matrices.size() == 1 && first.dtype == DType::float32 && first.shape[1] == columns && is_chunked(first);
}

// In float32, and in the order of the packed columns.
ArrayView prepared_x(LaunchList& list, const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const int limit = call.activations ? 127 : 0;
  if (limit == 0 && !weight.packing.reordered && !call.overlapping &&
      suits_the_kernel(call.xs, weight.packing.columns()))
    return call.xs[0];
  ArrayView staged = list.workspace(DType::float32, {call.tokens(), weight.packing.columns()});
  for (std::int64_t first = 0; const ArrayView& x : call.xs) {
    list.add(weight.kernel(fma_prepare_request, x.dtype, limit), x, weight.columns, slice(staged, first, x.shape[0]));
    first += x.shape[0];
  }
  return staged;
}

}  // namespace

void add_portable_matmul(LaunchList& list, const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const ArrayView x = prepared_x(list, call);
  for (std::int64_t first = 0; const Epilogue& epilogue : call.epilogues) {
    list.add(weight.kernel(fma_request, epilogue.tokens() == 1 ? 1 : tokens_together, epilogue.form()),
             slice(x, first, epilogue.tokens()), weight.fields(weight.expert(call.expert)),
             epilogue.fields(weight.scheme.columns));
    first += epilogue.tokens();
  }
}

}  // namespace bitlathe

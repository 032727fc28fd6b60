#pragma once

#include <optional>

#include "bitlathe/array.hpp"
#include "bitlathe/matmul.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {

struct ExpertsOptions {
  std::optional<ArrayView> routing_weights = {};  // [tokens, top_k]
  std::optional<ArrayView> bias = {};             // [E, N]
  std::optional<Activations> activations = {};    // only int8
  Stream stream = nullptr;
};

// Multiplies each token by the experts of w [E, N, K] that `expert_ids` [tokens, top_k] picks. x is [tokens, K], or
// [tokens, top_k, K]. `out` is contiguous: [tokens, top_k, N], or with routing weights the weighted sums [tokens, N].
void experts(const ArrayView& x, const Weight& w, const ArrayView& expert_ids, const ArrayView& out,
             const ExpertsOptions& options = {});

}  // namespace bitlathe

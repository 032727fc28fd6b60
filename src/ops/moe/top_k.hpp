#pragma once

#include <optional>

#include "runtime/launch.hpp"

namespace bitlathe {

inline constexpr std::int64_t most_routed_experts = 1024;

// Picks each token's experts by a router's logits, on the device. All but the ids are float32.
struct TopK {
  ArrayView logits;                        // [tokens, experts]
  ArrayView ids;                           // int32 [tokens, top_k]
  ArrayView weights;                       // [tokens, top_k]: the softmax of the logits
  bool renormalizes;                       // so that a token's weights add up to 1
  std::optional<ArrayView> expert_scales;  // [experts], by which the weights are then multiplied
};

void add_top_k(LaunchList& list, const TopK& call);

}  // namespace bitlathe

#include "ops/moe/top_k.hpp"

#include "ops/requests.hpp"

namespace bitlathe {

void add_top_k(LaunchList& list, const TopK& call) {
  list.add(lazy(top_k_request()), call.logits, Argument(call.expert_scales, true), call.ids, call.weights,
           std::int64_t{call.renormalizes ? 1 : 0});
}

}  // namespace bitlathe

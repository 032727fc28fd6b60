#include "ops/gating.hpp"

#include "ops/requests.hpp"

namespace bitlathe {

void add_gating(LaunchList& list, const ArrayView& gates, const ArrayView& ups, const ArrayView& y, int activation) {
  list.add(lazy(gate_request(gates.dtype, ups.dtype, y.dtype)), gates, ups, y, std::int64_t{activation});
}

void add_soft_cap(LaunchList& list, const ArrayView& logits, double cap) {
  list.add(lazy(soft_cap_request()), logits, cap);
}

}  // namespace bitlathe

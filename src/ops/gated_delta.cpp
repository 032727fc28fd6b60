#include "ops/gated_delta.hpp"

#include "ops/requests.hpp"

namespace bitlathe {

void add_gated_delta(LaunchList& list, const Target& target, const GatedDelta& call) {
  const DeltaHeads& sizes = call.heads;
  const std::array<Argument, 6> heads{call.inputs,       call.convolved,  sizes.key_heads,
                                      sizes.value_heads, sizes.key_width, sizes.value_width};
  const std::array<Argument, 3> states{call.records, call.first_record, call.pages_in_state};
  const std::array places{Argument(call.rows, true), Argument(call.pages, true)};
  list.add(lazy(convolve_request(call.inputs.dtype)), heads, states, places, Argument(call.taps, true));
  list.add(lazy(recur_request(call.inputs.dtype, target.family == Family::cpu ? widest_delta_head : sizes.key_width)),
           heads, states, places, Argument(call.chunks, true), Argument(call.decays, true), call.out,
           std::int64_t{sizes.are_tiled ? 1 : 0});
}

}  // namespace bitlathe

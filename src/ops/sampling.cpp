#include "ops/sampling.hpp"

#include "base/support/integers.hpp"
#include "ops/requests.hpp"

namespace bitlathe {

LaunchList sampling_launches(const Sampling& call) {
  constexpr std::int64_t chunk = 1024;  // CHUNK in kernels/sampling/choose.py
  const Shape& shape = call.logits.shape;
  const std::array<Argument, 4> choices{call.logits, call.settings, call.histories, call.results};
  LaunchList list;
  const ArrayView summaries =
      list.workspace(DType::float32, {shape[0], ceil_div(shape[1], chunk), 4});  // three, and padding
  list.add(lazy(summarize_request()), choices, summaries);
  list.add(lazy(choose_request()), choices, summaries,
           call.filters ? list.workspace(DType::uint64, shape) : Argument());
  if (call.has_log_probabilities) list.add(lazy(log_probabilities_request()), choices);
  return list;
}

LaunchList feed_back_launches(const ArrayView& given, const ArrayView& results, const ArrayView& tokens) {
  LaunchList list;
  list.add(lazy(feed_back_request()), given, results, tokens);
  return list;
}

}  // namespace bitlathe

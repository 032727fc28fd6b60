#include "llm/speculation/costs.hpp"

#include <algorithm>

namespace bitlathe::llm {

DraftCosts::DraftCosts(const Decoder& target)
    : any_draft(target.facts->target.family == Family::cpu ? 0.5 : 0.3),
      row(target.facts->target.family == Family::cpu ? 0.12 : 0.02) {}

// In a larger batch the weights are read for others anyway, so a drafted row costs nearly what a sequence's own does.
std::int64_t DraftCosts::best_length(const std::function<double(std::int64_t)>& chance, std::int64_t most,
                                     std::int64_t running) const {
  constexpr std::int64_t longest = 15;
  const auto count = static_cast<double>(running);
  const double each = row * count / (1 + row * (count - 1)) + guess;
  std::int64_t best = 0;
  double best_rate = 1;
  double all_accepted = 1;
  double tokens = 1;
  for (std::int64_t length = 1; length <= std::min(most, longest); ++length) {
    all_accepted *= chance(length - 1);
    tokens += all_accepted;
    const double rate = tokens / (1 + any_draft + each * static_cast<double>(length));
    if (rate > best_rate) std::tie(best, best_rate) = std::pair(length, rate);
  }
  return best;
}

}  // namespace bitlathe::llm

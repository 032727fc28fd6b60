#include "llm/speculation/costs.hpp"

#include <algorithm>

namespace bitlathe::llm {

// A CPU's kernel for one row takes two as well. Each row of a mixture reads experts of its own, unless they are few.
DraftCosts::DraftCosts(const Decoder& target) {
  if (target.facts->target.family == Family::cpu)
    std::tie(shortest_draft, any_draft, row) = std::tuple(0.3, 0.75, 0.05);
  const ExpertsConfig& experts = target.config.experts;
  const auto read = static_cast<double>(target.bytes_read_per_token());
  for (const Weight& weight : target.multiplied_weights()) {
    if (weight.shape().size() < 3) continue;
    const double chosen = static_cast<double>(experts.top_k) / static_cast<double>(experts.count);
    row += static_cast<double>(weight.nbytes()) * chosen * (1 - chosen) / read;
  }
}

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
    const double rate = tokens / (1 + (length == 1 ? shortest_draft : any_draft) + each * static_cast<double>(length));
    if (rate > best_rate) std::tie(best, best_rate) = std::pair(length, rate);
  }
  return best;
}

}  // namespace bitlathe::llm

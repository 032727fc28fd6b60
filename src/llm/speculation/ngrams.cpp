#include "llm/speculation/ngrams.hpp"

#include <algorithm>

namespace bitlathe::llm {

// A match that goes on is kept. Otherwise the longest of the latest few places with the same last pair takes over.
void NgramMatcher::add_last(std::span<const Token> tokens, bool learns) {
  constexpr int most_candidates = 32;
  const std::int64_t end = std::ssize(tokens);
  const bool goes_on = matched_ > 0 && tokens[source_++] == tokens.back();
  if (matched_ > 0 && learns) rates_.at(matched_).note(goes_on);
  matched_ = goes_on ? std::min(matched_ + 1, longest_match) : 0;
  const std::uint64_t pair = end < 2 ? UINT64_MAX : static_cast<std::uint64_t>(tokens[end - 2]) << 32 | tokens.back();
  std::int64_t place = earlier_.emplace_back(std::exchange(latest_[pair], static_cast<std::int32_t>(end)));
  for (int i = 0; i < most_candidates && place > 0 && matched_ < longest_match; ++i, place = earlier_[place - 1]) {
    std::int64_t length = 2;
    while (length < std::min(place, longest_match) && tokens[place - length - 1] == tokens[end - length - 1]) ++length;
    if (length > matched_) std::tie(source_, matched_) = std::pair(place, length);
  }
}

double NgramMatcher::chance_after(std::int64_t length) const {
  const std::int64_t capped = std::min(length, longest_match);
  return rates_.at(capped).chance(1 - 1.5 / static_cast<double>(capped));
}

std::vector<Token> NgramMatcher::guess(std::span<const Token> tokens, const DraftCosts& costs, std::int64_t most,
                                       std::int64_t running) {
  for (const bool learns = !earlier_.empty(); earlier_.size() < tokens.size();)
    add_last(tokens.first(earlier_.size() + 1), learns);
  if (matched_ == 0) return {};
  std::vector<Token> draft(
      costs.best_length([&](std::int64_t i) { return chance_after(matched_ + i); }, most, running));
  const std::span since = tokens.subspan(source_);  // repeats, if the draft is longer
  for (std::size_t i = 0; i < draft.size(); ++i) draft[i] = since[i % since.size()];
  return draft;
}

void NgramDrafter::draft(std::span<const DraftRequest> requests, std::int64_t running) {
  auto earlier = std::exchange(matchers_, {});
  for (const auto& [sequence, _, most] : requests) {
    matchers_.insert(earlier.extract(sequence->arrival));
    sequence->draft = matchers_[sequence->arrival].guess(sequence->tokens, costs_, most, running);
  }
}

}  // namespace bitlathe::llm

// Guesses that a sequence goes on as it did the last time that it ended alike, as when an answer quotes its prompt.
#pragma once

#include <unordered_map>

#include "llm/scheduler.hpp"
#include "llm/speculation/costs.hpp"

namespace bitlathe::llm {

// Of one sequence. It learns how far to trust a match of each length from every token, whether drafted or not.
class NgramMatcher {
 public:
  // The tokens are those of the last call, and more.
  std::vector<Token> guess(std::span<const Token> tokens, const DraftCosts& costs, std::int64_t most,
                           std::int64_t running);

 private:
  static constexpr std::int64_t longest_match = 16;

  void add_last(std::span<const Token> tokens, bool learns);
  [[nodiscard]] double chance_after(std::int64_t length) const;

  std::unordered_map<std::uint64_t, std::int32_t> latest_;  // the place after each pair of tokens
  std::vector<std::int32_t> earlier_;                       // for each token: the like for its pair until then, or 0
  std::int64_t source_ = 0;                                 // the place after the best match
  std::int64_t matched_ = 0;                                // its length
  std::array<HitRate, longest_match + 1> rates_;
};

class NgramDrafter {
 public:
  explicit NgramDrafter(const DraftCosts& costs) : costs_(costs) {}

  void draft(std::span<const DraftRequest> requests, std::int64_t running);

 private:
  DraftCosts costs_;
  std::map<std::int64_t, NgramMatcher> matchers_;  // by the sequence's arrival
};

}  // namespace bitlathe::llm

// How long a draft should be. It is decided by a model of the costs and not by a clock, so that a run can be repeated.
#pragma once

#include <functional>

#include "llm/model.hpp"

namespace bitlathe::llm {

// As shares of a step that decodes one token.
struct DraftCosts {
  explicit DraftCosts(const Decoder& target);

  // That which gives the most tokens for the time; 0 if none pays. `chance(i)` is that of the draft's token i being
  // accepted, if those before it are.
  [[nodiscard]] std::int64_t best_length(const std::function<double(std::int64_t)>& chance, std::int64_t most,
                                         std::int64_t running) const;

  double any_draft = 0.3;       // of leaving the kernels for one row,
  double shortest_draft = 0.3;  // and the same with a draft of one token
  double row = 0.02;
  double guess = 0;  // of making each token
};

// How often guesses were right of late.
class HitRate {
 public:
  void note(bool is_hit) {
    fade();
    hits_ += is_hit ? 1 : 0;
    tries_ += 1;
  }

  void fade() {
    hits_ *= 0.97;
    tries_ *= 0.97;
  }

  // `usual` counts as four tries.
  [[nodiscard]] double chance(double usual) const { return (hits_ + 4 * usual) / (tries_ + 4); }

 private:
  double hits_ = 0;
  double tries_ = 0;
};

}  // namespace bitlathe::llm

// The tokens that a model is calibrated on.
#pragma once

#include "bitlathe/llm.hpp"
#include "checkpoints/checkpoint.hpp"
#include "llm/config.hpp"

namespace bitlathe::calibration {

inline constexpr std::int64_t longest_sequence = 512;
inline constexpr std::int64_t fewest_tokens = 1024;
inline constexpr std::int64_t most_tokens = 1 << 20;

// Sequences of one length, end to end.
struct Sequences {
  std::vector<Token> tokens;
  std::int64_t length = 1;

  [[nodiscard]] std::int64_t count() const { return std::ssize(tokens) / length; }

  // The starts of so many of them from the `first` on, or of all that are left.
  [[nodiscard]] Sequences some(std::int64_t first, std::int64_t wanted, std::int64_t most_length) const;
};

struct Text {
  Sequences fitted;
  Sequences held_out;  // an eighth as many, on which the result is judged
};

// Each gives about `count` tokens to fit, or as many as the document has. The checkpoint is named as a model's.
Text sampled_text(const checkpoints::Checkpoint& model, const llm::Config& config, LLMOptions options,
                  std::int64_t count);
Text given_text(const checkpoints::Checkpoint& model, const llm::Config& config, std::span<const Token> document,
                std::int64_t count);

}  // namespace bitlathe::calibration

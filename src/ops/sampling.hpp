// Chooses tokens from logits, on the device. kernels/sampling has its kernels.
#pragma once

#include <array>
#include <optional>

#include "runtime/launch.hpp"

namespace bitlathe {

inline constexpr int most_alternatives = 20;

// A line of `Sampling::settings`.
struct ChoiceSettings {
  float temperature = 0;  // 0 takes the likeliest token
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::int32_t top_k = 0;          // 0 for all
  std::int32_t history = -1;       // a line of `histories`; without one, no penalty applies
  std::int32_t alternatives = -1;  // how many are wanted; -1 for no log-probability at all
  std::int32_t position = 0;       // with the seed, it decides the noise
  std::uint64_t seed = 0;

  [[nodiscard]] bool filters() const { return temperature > 0 && (top_k > 0 || top_p < 1 || min_p > 0); }
};

// A line of `Sampling::results`. The token is -1 if a logit was NaN or infinite.
struct Choice {
  struct Scored {
    std::int32_t token;
    float log_probability;
  };

  Scored chosen;
  std::array<Scored, most_alternatives> alternatives;
};

// For each token of the vocabulary, a history has 1 if it is in the prompt, plus 2 for each time that it was chosen.
inline constexpr std::int32_t in_prompt = 1;
inline constexpr std::int32_t chosen_once = 2;
inline constexpr std::int32_t forbidden = -1;  // in place of those

inline constexpr std::int64_t sampling_bytes_per_logit =
    12;  // at most: for a history, and a candidate in the workspace

struct Sampling {
  ArrayView logits;  // float32 [rows, vocabulary]; the rest are int32
  ArrayView settings;
  ArrayView results;
  std::optional<ArrayView> histories = {};
  bool filters = false;  // whether any row does
  bool has_log_probabilities = false;
};

LaunchList sampling_launches(const Sampling& call);

// Copies `given` to `tokens`, but takes the token of `results`' row i for each -1 - i.
LaunchList feed_back_launches(const ArrayView& given, const ArrayView& results, const ArrayView& tokens);

}  // namespace bitlathe

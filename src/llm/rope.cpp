#include "llm/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/support/error.hpp"
#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

using checkpoints::Settings;

struct Scaling {
  const Settings& parameters;
  double theta;
  double original;  // the context that the model was first trained for
  double stretch;   // the present one over that

  [[nodiscard]] double factor() const { return positive(parameters["factor"]); }
  [[nodiscard]] double number(std::string_view key, double if_absent) const {
    return positive(parameters[key], if_absent);
  }
};

// `share` of a frequency is slowed down by the factor.
void blend(float& frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency / factor * share + frequency * (1 - share));
}

void scale_as_llama3(RopeTable& table, const Scaling& scaling) {
  const double low = positive(scaling.parameters["low_freq_factor"]);
  const double high = positive(scaling.parameters["high_freq_factor"]);
  for (float& frequency : table.frequencies) {
    const double turns = scaling.original * frequency / (2 * std::numbers::pi);
    blend(frequency, scaling.factor(), turns >= high ? 0 : turns <= low ? 1 : (high - turns) / (high - low));
  }
}

void scale_as_yarn(RopeTable& table, const Scaling& scaling) {
  const double factor = scaling.number("factor", scaling.stretch);
  const auto pairs = static_cast<double>(table.pairs);
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(scaling.original / (times * 2 * std::numbers::pi)) / std::log(scaling.theta);
  };
  double low = pair_that_turns(scaling.number("beta_fast", 32));
  double high = pair_that_turns(scaling.number("beta_slow", 1));
  if (scaling.parameters["truncate"].flag(true)) std::tie(low, high) = std::pair(std::floor(low), std::ceil(high));
  std::tie(low, high) = std::pair(std::max(low, 0.0), std::min(high, 2 * pairs - 1));
  for (double pair = 0; float& frequency : table.frequencies)
    blend(frequency, factor, (pair++ - low) / (high != low ? high - low : 0.001));

  const auto magnitude = [&](double weight) { return factor > 1 ? 0.1 * weight * std::log(factor) + 1 : 1; };
  const auto weight = [&](std::string_view key) {
    return scaling.parameters[key] ? scaling.parameters[key].number() : 0;
  };
  const bool has_weights = weight("mscale") != 0 && weight("mscale_all_dim") != 0;
  table.amplitude =
      scaling.number("attention_factor",
                     has_weights ? magnitude(weight("mscale")) / magnitude(weight("mscale_all_dim")) : magnitude(1));
  table.stretched_context = std::llround(std::min(scaling.original * factor, 1e12));
}

void scale_as_longrope(RopeTable& table, const Scaling& scaling) {
  const std::vector<float> plain = std::exchange(table.frequencies, {});
  for (const Settings& list : {scaling.parameters["short_factor"], scaling.parameters["long_factor"]}) {
    const std::vector<Settings> factors = list.items();
    if (factors.size() != plain.size()) throw list.refusal(text("it must be a list of {} numbers", plain.size()));
    for (std::size_t i = 0; i < plain.size(); ++i)
      table.frequencies.push_back(static_cast<float>(plain[i] / positive(factors[i])));
  }
  const double factor = scaling.number("factor", scaling.stretch);
  table.amplitude =
      scaling.number("attention_factor", factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(scaling.original)) : 1);
  table.short_length = std::llround(scaling.original);
}

// The other pairs do not turn.
void keep_fastest(RopeTable& table, const Scaling& scaling) {
  const double kept = std::floor(scaling.number("partial_rotary_factor", 1) * static_cast<double>(table.pairs));
  for (double pair = 0; float& frequency : table.frequencies)
    frequency = pair++ < kept ? static_cast<float>(frequency / scaling.number("factor", 1)) : 0;
}

}  // namespace

RopeTable rope_table(const Settings& parameters, const Settings& config, double theta, std::int64_t head_width,
                     const checkpoints::Audit& audit, bool may_be_partial) {
  const std::string kind =
      parameters["rope_type"]
          .otherwise(parameters["type"])
          .one_of({"default", "linear", "llama3", "yarn", "longrope", "su", "proportional"}, "default");
  // For text, the axes of a multimodal rotation all have one position, so their sections do not matter.
  audit.check_keys(
      parameters,
      text("rope_type type rope_theta factor original_max_position_embeddings finetuned low_freq_factor "
           "high_freq_factor beta_fast beta_slow truncate attention_factor mscale mscale_all_dim short_factor "
           "long_factor mrope_section mrope_interleaved partial_rotary_factor{}",
           may_be_partial || kind == "proportional" ? "" : "=1"));
  const Settings share =
      may_be_partial ? parameters["partial_rotary_factor"].otherwise(config["partial_rotary_factor"]) : Settings();
  RopeTable table;
  table.pairs = static_cast<std::int64_t>(static_cast<double>(head_width) * std::min(positive(share, 1), 2.0)) / 2;
  if (table.pairs < 1 || 2 * table.pairs > head_width) throw share.refusal("it must be a share of a head's columns");
  theta = positive(parameters["rope_theta"], theta);
  for (std::int64_t pair = 0; pair < table.pairs; ++pair) {
    const float exponent = static_cast<float>(pair) / static_cast<float>(table.pairs);
    table.frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));  // in float32, as in training
  }

  const Settings context = config["max_position_embeddings"];
  const double original = positive(config["original_max_position_embeddings"]
                                       .otherwise(parameters["original_max_position_embeddings"])
                                       .otherwise(context));
  const Scaling scaling{parameters, theta, original, positive(context) / original};
  if (kind == "longrope" || kind == "su" ||
      (kind == "yarn" && parameters["long_factor"])) {  // Phi-3 had all three names
    scale_as_longrope(table, scaling);
  } else if (kind == "yarn") {
    scale_as_yarn(table, scaling);
  } else if (kind == "llama3") {
    scale_as_llama3(table, scaling);
  } else if (kind == "proportional") {
    keep_fastest(table, scaling);
  } else if (kind == "linear") {
    for (float& frequency : table.frequencies) blend(frequency, scaling.factor(), 1);
  }
  return table;
}

}  // namespace bitlathe::llm

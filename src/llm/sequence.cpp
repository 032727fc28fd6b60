#include "llm/sequence.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"

namespace bitlathe::llm {
namespace {

constexpr double least_temperature = 1e-5;  // below it, only the likeliest token has a chance anyway

float within(std::string_view name, double value, double lowest, double highest) {
  if (value >= lowest && value <= highest) return static_cast<float>(value);
  throw value_error("{} is {} but must be from {} to {}", name, value, lowest, highest);
}

void check_tokens(std::string_view what, std::span<const Token> tokens, std::int64_t vocabulary) {
  const auto bad = std::ranges::find_if(tokens, [&](Token token) { return token < 0 || token >= vocabulary; });
  if (bad == tokens.end()) return;
  throw value_error("{} has the id {} at position {}, but the model's ids are 0 to {}; use the model's own tokenizer",
                    what, *bad, bad - tokens.begin(), vocabulary - 1);
}

Sequence sequence_of(std::span<const Token> prompt, std::int64_t vocabulary, std::int64_t context, std::int64_t room) {
  if (prompt.empty()) throw value_error("the prompt is empty, but must have at least one token");
  if (std::ssize(prompt) + room > context) {
    throw value_error(
        "the prompt has {} tokens, but the context is {}{}; shorten it, or if `context` or `cache_limit` has lowered "
        "that, raise them",
        prompt.size(), context, room > 0 ? " and must hold a new token too" : "");
  }
  check_tokens("the prompt", prompt, vocabulary);
  Sequence sequence;
  sequence.tokens.assign(prompt.begin(), prompt.end());
  sequence.prompt_length = std::ssize(prompt);
  return sequence;
}

// To turn on top-k, top-p or min-p is to ask for sampling.
ChoiceSettings choice_settings(const GenerateOptions& given, const GenerationDefaults& defaults,
                               std::int64_t vocabulary) {
  const GenerateOptions& usual = defaults.options;
  const bool samples = defaults.samples || given.top_k > 0 || given.top_p.value_or(1) < 1 || given.min_p > 0;
  const float temperature =
      within("temperature", given.temperature.value_or(samples ? usual.temperature.value_or(1) : 0), 0, 1e6);
  const std::int64_t top_k = given.top_k.value_or(usual.top_k.value_or(0));
  if (top_k < 0) throw value_error("top_k is {} but must be positive, or 0 for no limit", top_k);
  if (given.logprobs) within("logprobs", *given.logprobs, 0, most_alternatives);
  std::random_device entropy;
  return {
      .temperature = temperature < least_temperature ? 0 : temperature,
      .top_p = within("top_p", given.top_p.value_or(usual.top_p.value_or(1)), 0, 1),
      .min_p = within("min_p", given.min_p.value_or(usual.min_p.value_or(0)), 0, 1),
      .repetition_penalty = within(
          "repetition_penalty", given.repetition_penalty.value_or(usual.repetition_penalty.value_or(1)), 0.001, 1000),
      .presence_penalty =
          within("presence_penalty", given.presence_penalty.value_or(usual.presence_penalty.value_or(0)), -1e6, 1e6),
      .frequency_penalty =
          within("frequency_penalty", given.frequency_penalty.value_or(usual.frequency_penalty.value_or(0)), -1e6, 1e6),
      .top_k = static_cast<std::int32_t>(top_k < vocabulary ? top_k : 0),
      .alternatives = given.logprobs ? static_cast<int>(std::min<std::int64_t>(*given.logprobs, vocabulary)) : -1,
      .seed = given.seed ? *given.seed : std::uniform_int_distribution<std::uint64_t>()(entropy)};
}

}  // namespace

// Older models keep these settings in config.json.
GenerationDefaults::GenerationDefaults(const checkpoints::Checkpoint& checkpoint, const checkpoints::Audit& audit) {
  using checkpoints::Settings;
  const Settings file =
      checkpoint.metadata ? Settings() : Settings::read_if_there(checkpoint.folder / "generation_config.json");
  const std::string_view decoding =
      "repetition_penalty presence_penalty frequency_penalty length_penalty num_beams=1 num_beam_groups=1 "
      "num_return_sequences=1 min_length=0 typical_p=1 encoder_repetition_penalty=1 *no_repeat_ngram_size=0 "
      "*_penalty=0 *_cutoff=0";
  const std::string_view others =
      "suppress_tokens do_sample temperature top_k top_p min_p *_token_id _* *_version max_length max_new_tokens "
      "max_window_size "
      "use_cache cache_* compile_config disable_compile chat_format attn_implementation trust_remote_code output_* "
      "return_dict_in_generate *assistant* target_lookbehind early_stopping";
  audit.check_keys(file.otherwise(checkpoint.config), text("{} {}", decoding, file ? others : "*"));
  const auto number = [&](std::string_view key, std::string_view in_gguf) -> std::optional<double> {
    const Settings setting =
        file.otherwise(checkpoint.config)[key].otherwise(checkpoint.metadata[text("general.sampling.{}", in_gguf)]);
    return setting ? std::optional(setting.number()) : std::nullopt;
  };
  options.temperature = number("temperature", "temp");
  options.top_p = number("top_p", "top_p");
  options.min_p = number("min_p", "min_p");
  options.repetition_penalty = number("repetition_penalty", "penalty_repeat");
  options.presence_penalty = number("presence_penalty", "penalty_present");
  options.frequency_penalty = number("frequency_penalty", "penalty_freq");
  options.top_k = static_cast<std::int64_t>(std::clamp(number("top_k", "top_k").value_or(0), 0.0, 1e9));
  samples = file.otherwise(checkpoint.config)["do_sample"].flag(checkpoint.metadata && options.temperature);
  try {
    choice_settings({}, *this, 1);
  } catch (const Error& error) {
    throw value_error("in {}, {}", file ? "generation_config.json" : "the checkpoint's settings", error.what());
  }

  for (const Settings& token : file.otherwise(checkpoint.config)["suppress_tokens"].items()) {
    if (std::in_range<Token>(token.integer())) suppressed.push_back(static_cast<Token>(token.integer()));
  }

  const Settings ends = file["eos_token_id"]
                            .otherwise(checkpoint.config["eos_token_id"])
                            .otherwise(checkpoint.config["text_config"]["eos_token_id"]);
  for (const Settings& token : !ends || ends.json().is_array() ? ends.items() : std::vector{ends}) {
    if (std::in_range<Token>(token.integer())) options.stop_tokens.push_back(static_cast<Token>(token.integer()));
  }
}

Sequence new_sequence(std::span<const Token> prompt, const GenerateOptions& options, const GenerationDefaults& defaults,
                      std::int64_t vocabulary, std::int64_t context) {
  if (options.max_tokens < 0) throw value_error("max_tokens is {} but cannot be negative", options.max_tokens);
  Sequence sequence = sequence_of(prompt, vocabulary, context, 1);
  sequence.final_length = sequence.prompt_length + std::min(options.max_tokens, context - sequence.prompt_length);
  sequence.settings = choice_settings(options, defaults, vocabulary);
  check_tokens("stop", options.stop_tokens, vocabulary);
  std::ranges::copy_if(defaults.suppressed, std::back_inserter(sequence.suppressed),
                       [&](Token token) { return token >= 0 && token < vocabulary; });
  sequence.priority = options.priority;
  sequence.stop_tokens = options.stop_tokens;
  if (!options.ignore_eos) std::ranges::copy(defaults.options.stop_tokens, std::back_inserter(sequence.stop_tokens));
  return sequence;
}

Sequence sequence_for_logits(std::span<const Token> tokens, std::int64_t vocabulary, std::int64_t context) {
  Sequence sequence = sequence_of(tokens, vocabulary, context, 0);
  sequence.final_length = sequence.prompt_length + 1;
  sequence.logits = host_array(DType::float32, {std::ssize(tokens), vocabulary});
  return sequence;
}

}  // namespace bitlathe::llm

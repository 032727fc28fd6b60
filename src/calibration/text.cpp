#include "calibration/text.hpp"

#include <nlohmann/json.hpp>
#include <random>

#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/integers.hpp"
#include "llm/generator.hpp"

namespace bitlathe::calibration {
namespace {

constexpr std::int64_t fitted_for_each_held_out = 8;

// Some models need theirs, and give nonsense without it. Others name one that their tokenizer never adds.
std::vector<Token> start_of_text(const checkpoints::Checkpoint& model, const llm::Config& config) {
  const checkpoints::Settings token =
      model.config["bos_token_id"].otherwise(model.config["text_config"]["bos_token_id"]);
  bool is_added = model.metadata["tokenizer.ggml.add_bos_token"].flag(true);
  if (const std::filesystem::path file = model.folder / "tokenizer.json"; !model.metadata && is_there(file)) {
    const auto keeps = [](int depth, nlohmann::json::parse_event_t event, const nlohmann::json& key) {
      return depth != 1 || event != nlohmann::json::parse_event_t::key || key == "post_processor";
    };
    is_added =
        nlohmann::json::parse(read_file(file, 1 << 30), keeps, false).dump().find(R"("single":[{"SpecialToken")") !=
        std::string::npos;
  }
  const std::int64_t number = is_added && token && token.json().is_number_integer() ? token.integer() : -1;
  return std::vector<Token>(number >= 0 && number < config.vocabulary ? 1 : 0, static_cast<Token>(number));
}

// LongRoPE would turn a longer sequence otherwise.
std::int64_t sequence_length(const llm::Config& config, std::int64_t count) {
  const std::int64_t length = std::min({longest_sequence, config.context, config.ropes[0].short_length, count / 8});
  if (length < 4) throw value_error("the model's context of {} tokens is too short to calibrate it", length);
  return length;
}

// The held-out ones are spread among the others.
Text split_up(const std::vector<std::vector<Token>>& sequences) {
  const std::int64_t length = std::ssize(sequences[0]);
  Text parts{{{}, length}, {{}, length}};
  for (std::int64_t i = 0; i < std::ssize(sequences); ++i) {
    Sequences& part = i % (fitted_for_each_held_out + 1) == 1 ? parts.held_out : parts.fitted;
    part.tokens.insert(part.tokens.end(), sequences[i].begin(), sequences[i].end());
  }
  return parts;
}

std::int64_t sequences_for(std::int64_t count, std::int64_t length) {
  const std::int64_t fitted = ceil_div(count, length);
  return fitted + ceil_div(fitted, fitted_for_each_held_out);
}

}  // namespace

Sequences Sequences::some(std::int64_t first, std::int64_t wanted, std::int64_t most_length) const {
  Sequences result{{}, std::min(length, most_length)};
  for (std::int64_t i = first; i < std::min(first + wanted, count()); ++i)
    std::copy_n(tokens.begin() + i * length, result.length, std::back_inserter(result.tokens));
  return result;
}

// Each sequence starts with a random token, which spreads their subjects, and goes on by the model's own probabilities.
Text sampled_text(const checkpoints::Checkpoint& model, const llm::Config& config, LLMOptions options,
                  std::int64_t count) {
  const std::int64_t length = sequence_length(config, count);
  options.context = length;
  llm::Generator generator(model, options);
  // NOLINTNEXTLINE(bugprone-random-generator-seed): each run must give the same text
  std::mt19937_64 random(0);
  std::vector sequences(sequences_for(count, length), start_of_text(model, config));
  llm::Sequences running;
  for (std::vector<Token>& prompt : sequences) {
    prompt.push_back(static_cast<Token>(random() % config.vocabulary));
    const GenerateOptions plain{.max_tokens = length - std::ssize(prompt),
                                .temperature = 1,
                                .top_k = 0,
                                .top_p = 1,
                                .min_p = 0,
                                .repetition_penalty = 1,
                                .presence_penalty = 0,
                                .frequency_penalty = 0,
                                .seed = random() >> 1,
                                .ignore_eos = true};
    running.push_back(generator.submit({&prompt, 1}, plain)[0]);
  }
  for (auto sequence = sequences.begin();
       const Completion& rest : generator.loop().take(running, llm::Until::all_finish))
    std::ranges::copy(rest.tokens, std::back_inserter(*sequence++));
  return split_up(sequences);
}

// The sequences are spread evenly over the document.
Text given_text(const checkpoints::Checkpoint& model, const llm::Config& config, std::span<const Token> document,
                std::int64_t count) {
  const std::int64_t size = std::ssize(document);
  if (size < fewest_tokens)
    throw value_error("the calibration text has {} tokens, but needs at least {}", size, fewest_tokens);
  const auto bad = std::ranges::find_if(document, [&](Token token) { return token < 0 || token >= config.vocabulary; });
  if (bad != document.end())
    throw value_error("the calibration text has the token {}, but the model has only {}", *bad, config.vocabulary);
  const std::int64_t length = sequence_length(config, std::min(count, size));
  std::vector sequences(std::min(sequences_for(count, length), size / length), start_of_text(model, config));
  for (std::int64_t i = 0; i < std::ssize(sequences); ++i) {
    std::copy_n(document.begin() + i * (size / std::ssize(sequences)), length - std::ssize(sequences[i]),
                std::back_inserter(sequences[i]));
  }
  return split_up(sequences);
}

}  // namespace bitlathe::calibration

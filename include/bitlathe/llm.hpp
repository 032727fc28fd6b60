#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bitlathe/array.hpp"

namespace bitlathe {

namespace llm {
class Generator;
struct Sequence;
}  // namespace llm

using Token = std::int32_t;

struct LLMOptions {
  std::string device = {};                       // empty: the best one present
  std::optional<std::string> weights = {};       // a format, such as "int4", to round the layers' float matrices to
  std::optional<std::int64_t> context = {};      // the most tokens in a sequence; by default the model's own limit
  std::string activations = "auto";              // or "float32", "float16", "bfloat16", "int8"
  std::optional<std::int64_t> cache_limit = {};  // in bytes; by default most of the free memory. It is taken as needed.
  std::vector<std::string> ignore = {};          // settings and tensors that are not understood, but change nothing
  std::function<void(std::int64_t bytes, std::int64_t of)> progress = {};  // called while it loads
  bool batch_invariant = false;                   // a sequence's logits do not depend on the batch, to the last bit
  std::optional<std::string> draft = {};          // for speculative decoding: "ngram", or a smaller model's path
  std::optional<std::string> kv_cache = {};       // "int8" halves the cache
  std::optional<std::int64_t> memory_limit = {};  // in bytes, for the weights. Those that do not fit are offloaded.
};

// What is left empty follows the checkpoint's generation settings.
struct GenerateOptions {
  std::int64_t max_tokens = 256;
  std::optional<double> temperature = {};  // 0 takes the likeliest token
  std::optional<std::int64_t> top_k = {};  // 0 for no limit
  std::optional<double> top_p = {};
  std::optional<double> min_p = {};
  std::optional<double> repetition_penalty = {};  // divides the logits of all tokens so far; 1 for none
  std::optional<double> presence_penalty = {};    // is taken from the logits of the new tokens so far
  std::optional<double> frequency_penalty = {};   // the same, for each time that one came
  std::optional<std::uint64_t> seed = {};
  std::vector<Token> stop_tokens = {};  // beside the model's own
  bool ignore_eos = false;              // the model's own do not stop it
  std::optional<int> logprobs = {};     // each token's log-probability, and so many of the likeliest: up to 20
  int priority = 0;                     // higher ones go first
};

enum class FinishReason : std::uint8_t {
  none,    // more will come
  stop,    // the last token is a stop token
  length,  // max_tokens, or the end of the context
};

// By the model's own logits, before any penalty or temperature.
struct LogProbabilities {
  float chosen = 0;
  std::vector<std::pair<Token, float>> likeliest = {};
};

struct Completion {
  std::vector<Token> tokens;  // the new ones
  std::vector<LogProbabilities> logprobs;
  FinishReason finish_reason = FinishReason::none;
  std::int64_t cached_tokens = 0;  // of the prompt, whose keys and values an earlier request had left
};

// A request that is under way. Destroying it cancels the rest.
class Generation {
 public:
  Generation(std::shared_ptr<llm::Generator> generator, std::shared_ptr<llm::Sequence> sequence);
  Generation(Generation&&) noexcept = default;
  Generation& operator=(Generation&& other) noexcept;
  ~Generation();

  // The tokens that have come since the last call. It waits for at least one, unless the generation has finished.
  Completion next();

 private:
  std::shared_ptr<llm::Generator> generator_;
  std::shared_ptr<llm::Sequence> sequence_;
};

// A language model, from any checkpoint that `load` reads: tokens in, tokens out. Any number of threads may use one,
// and their requests are batched together. Copies are cheap, and share the model.
class LLM {
 public:
  explicit LLM(const std::filesystem::path& path, const LLMOptions& options = {});

  [[nodiscard]] const std::string& device() const;
  [[nodiscard]] std::int64_t vocabulary() const;
  [[nodiscard]] std::int64_t context() const;

  [[nodiscard]] Array logits(std::span<const Token> tokens) const;  // float32 [tokens, vocabulary], on the host

  [[nodiscard]] Completion generate(std::span<const Token> prompt, const GenerateOptions& options = {}) const;

  // Each prompt gets the seed as if it were alone, but each repeat of one gets another that follows from it.
  [[nodiscard]] std::vector<Completion> generate_batch(std::span<const std::vector<Token>> prompts,
                                                       const GenerateOptions& options = {}) const;

  [[nodiscard]] Generation stream(std::span<const Token> prompt, const GenerateOptions& options = {}) const;

 private:
  std::shared_ptr<llm::Generator> generator_;
};

}  // namespace bitlathe

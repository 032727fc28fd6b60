// A request, from its prompt to its last token.
#pragma once

#include <exception>

#include "bitlathe/llm.hpp"
#include "checkpoints/checkpoint.hpp"
#include "llm/kv_cache.hpp"
#include "ops/sampling.hpp"

namespace bitlathe::llm {

struct Sequence {
  std::vector<Token> tokens;  // the prompt, and then the new ones that the host has seen
  std::int64_t prompt_length = 0;
  std::int64_t final_length = 0;  // at most
  ChoiceSettings settings;
  std::vector<Token> stop_tokens;
  std::vector<Token> suppressed;  // are never chosen
  Array logits;                   // if it has memory, the request is for the prompt's logits, and for no new token
  int priority = 0;
  std::int64_t arrival = 0;  // its number

  // Each new token of a constrained sequence waits for its caller to say which are allowed: a bit for each.
  bool is_constrained = false;
  std::vector<std::uint8_t> allowed;

  std::vector<Token> draft;  // guesses of its next tokens, which its next step checks
  bool is_draft = false;     // a draft model's. It idles at its final length, and may be cut back to its prompt.

  bool is_running = false;
  PageList pages;
  std::int64_t cached = 0;         // tokens that are in those pages, or will be once the queued steps have run
  std::int64_t unseen = 0;         // new tokens that are still on the device
  std::int32_t latest_output = 0;  // where the last of those is among its step's outputs
  bool is_long = false;            // its pages have LongRoPE's second rotation

  Completion untaken;
  std::exception_ptr failure;
  bool has_ended = false;

  [[nodiscard]] std::int64_t length() const { return std::ssize(tokens) + unseen; }
  [[nodiscard]] bool awaits_caller() const { return is_constrained && allowed.empty(); }
  [[nodiscard]] bool needs_history() const {
    return !suppressed.empty() || settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
           settings.frequency_penalty != 0;
  }
};

using Sequences = std::vector<std::shared_ptr<Sequence>>;

// What a checkpoint asks for. Its temperature is the one for when it samples.
struct GenerationDefaults {
  GenerationDefaults(const checkpoints::Checkpoint& checkpoint, const checkpoints::Audit& audit);

  GenerateOptions options;
  bool samples = false;
  std::vector<Token> suppressed;
};

// Checks the options and the prompt.
Sequence new_sequence(std::span<const Token> prompt, const GenerateOptions& options, const GenerationDefaults& defaults,
                      std::int64_t vocabulary, std::int64_t context);
Sequence sequence_for_logits(std::span<const Token> tokens, std::int64_t vocabulary, std::int64_t context);

}  // namespace bitlathe::llm

// The engine: a model, its cache, and the loop that runs its steps.
#pragma once

#include "llm/runner.hpp"
#include "llm/step_loop.hpp"

namespace bitlathe::llm {

// A model's checkpoint, in transformers' form.
checkpoints::Checkpoint open_model(const std::filesystem::path& path, const std::vector<std::string>& ignore,
                                   const std::shared_ptr<checkpoints::Mirror>& mirror = nullptr);

class Generator {
 public:
  Generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  [[nodiscard]] const Decoder& model() const { return model_; }
  [[nodiscard]] std::int64_t context() const { return context_; }
  [[nodiscard]] StepLoop& loop() { return loop_; }

  // All are checked before any is queued.
  Sequences submit(std::span<const std::vector<Token>> prompts, const GenerateOptions& options);

  Array logits(std::span<const Token> tokens);

 private:
  Device* device_;
  GenerationDefaults defaults_;
  Decoder model_;
  Buffer stream_;
  KvCache cache_;
  std::int64_t context_;
  StepRunner runner_;
  StepLoop loop_;
};

}  // namespace bitlathe::llm

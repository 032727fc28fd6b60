// The engine: a model, its cache, and the loop that runs its steps.
#pragma once

#include "llm/loaded_model.hpp"
#include "llm/step_loop.hpp"

namespace bitlathe::llm {

// With no name, the best one present.
Device& chosen_device(std::string_view name);

class Generator {
 public:
  Generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  [[nodiscard]] const Decoder& model() const { return model_.decoder; }
  [[nodiscard]] std::int64_t context() const { return model_.context; }
  [[nodiscard]] const std::vector<Token>& end_tokens() const { return defaults_.options.stop_tokens; }
  [[nodiscard]] StepLoop& loop() { return loop_; }

  void load_kernels() { model_.runner.load_kernels(); }  // for every size of step, while no request runs

  // All are checked before any is queued.
  Sequences submit(std::span<const std::vector<Token>> prompts, const GenerateOptions& options,
                   bool are_constrained = false);

  Array logits(std::span<const Token> tokens);

 private:
  Device* device_;
  GenerationDefaults defaults_;
  Buffer stream_;
  LoadedModel model_;
  StepLoop loop_;
};

// The child of a fork never destroys its parent's, as it must not call a GPU's driver.
std::shared_ptr<Generator> new_generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options);

}  // namespace bitlathe::llm

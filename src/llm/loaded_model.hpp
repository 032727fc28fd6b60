// A model with all that it needs on its device to run steps.
#pragma once

#include "llm/runner.hpp"

namespace bitlathe::llm {

// A model's checkpoint, in transformers' form.
checkpoints::Checkpoint open_model(const std::filesystem::path& path, const std::vector<std::string>& ignore,
                                   const std::shared_ptr<checkpoints::Mirror>& mirror = nullptr);

// Its parts point to each other, and its stream must be idle before it is destroyed.
struct LoadedModel {
  LoadedModel(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, Device& device, Stream stream);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;
  ~LoadedModel() = default;

  BatchScheduler new_scheduler();

  Decoder decoder;
  KvCache cache;
  std::int64_t context;
  StepRunner runner;
};

}  // namespace bitlathe::llm

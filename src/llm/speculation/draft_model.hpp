// Guesses with a smaller model. It samples with the sequence's own noise, so the two agree as often as they can.
#pragma once

#include "llm/loaded_model.hpp"
#include "llm/speculation/costs.hpp"

namespace bitlathe::llm {

class DraftModel {
 public:
  DraftModel(const std::filesystem::path& path, const Decoder& target, const LLMOptions& options, Device& device,
             Stream stream);

  void draft(std::span<const DraftRequest> requests, std::int64_t running);

 private:
  // A sequence of the target's, as this model has it.
  struct Follower {
    std::shared_ptr<Sequence> sequence;  // from its first draft on
    HitRate rate;
  };

  void catch_up(Follower& follower, std::span<const Token> tokens) const;
  void start(Follower& follower, const DraftRequest& request, std::int64_t running);

  LoadedModel model_;
  BatchScheduler scheduler_;
  std::int64_t target_vocabulary_;
  DraftCosts costs_;
  std::map<std::int64_t, Follower> followers_;  // by the arrival of the target's sequence
  Batch batch_;
};

}  // namespace bitlathe::llm

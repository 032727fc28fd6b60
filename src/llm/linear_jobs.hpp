// A model's matrices are first listed, so that their size is known, and then loaded together.
#pragma once

#include <atomic>
#include <thread>

#include "bitlathe/llm.hpp"
#include "llm/model.hpp"

namespace bitlathe::llm {

class LinearJobs {
 public:
  struct Job {
    Linear* target;
    LinearSource source;
    std::int64_t size;
    bool may_move;
    std::optional<std::size_t> layer;
  };

  LinearJobs(TensorReader& tensors, const LLMOptions& options) : tensors_(&tensors), options_(&options) {}

  // In the order of their use. Floats are rounded to the options' `weights`.
  void add(Linear& target, LinearSource source);

  void add_experts(Mlp& stacks, LinearSource gate_up, LinearSource down);

  // One that is neither rounded nor offloaded: an embedding, the head or a router.
  void add_kept(Linear& target, LinearSource source);

  void set_layer(std::optional<std::size_t> layer) { layer_ = layer; }  // of those that are added next
  [[nodiscard]] std::span<const Job> listed() const { return jobs_; }

  // With no device, the weights are only descriptions. Gives the cache of the experts, if they need one.
  std::unique_ptr<ExpertCache> load(Device* device);

 private:
  static std::int64_t size_of(std::span<const Job> jobs);
  [[nodiscard]] std::vector<Job> dense_jobs() const;  // all but the experts

  void load_one(const Job& job, tiers::Store* store);
  std::vector<Weight*> load_resident(std::vector<Job> jobs);
  std::unique_ptr<ExpertCache> load_with_cache(Device& device, std::int64_t limit);
  void load_in_tiers(Device& device, std::int64_t limit);

  TensorReader* tensors_;
  const LLMOptions* options_;
  std::vector<Job> jobs_;
  std::optional<std::size_t> layer_;
  std::vector<std::vector<Job>> expert_jobs_;  // those of each layer's stacks, again
  std::thread::id caller_ = std::this_thread::get_id();
  std::int64_t total_ = 0;  // bytes
  std::atomic<std::int64_t> done_ = 0;
};

}  // namespace bitlathe::llm

// Runs batches on the device. The launches of each shape of step are bound once, and on CUDA become a graph.
#pragma once

#include <array>
#include <map>

#include "llm/forward.hpp"
#include "llm/scheduler.hpp"

namespace bitlathe::llm {

class StepRunner {
 public:
  StepRunner(const Decoder& model, Device& device, Stream stream, std::int64_t most_listed);

  // Otherwise each step of a new size waits for its own. Not while a step is being queued.
  void load_kernels();

  // Queues the step. Two may be under way, one in each slot.
  void start(const Batch& batch, int slot);
  std::span<const Choice> finish(int slot);  // waits for it

 private:
  struct Prepared {
    Work work;
    bool may_record;
    std::int64_t uses = 0;
    std::int64_t last_use = 0;  // the step's number
  };

  struct Slot {
    Buffer inputs;
    Buffer results;
    std::int64_t outputs = 0;
    Mark done;
  };

  StepShape shape_of(const Batch& batch);
  std::int64_t write_inputs(const Batch& batch, const StepShape& shape, void* address) const;
  void upload_histories(const Batch& batch);
  [[nodiscard]] LaunchList launches_for(const StepShape& shape) const;
  void grow_workspace(std::int64_t size);
  const Work& work_for(const StepShape& shape);
  void download_logits(const Batch& batch);

  const Decoder* model_;
  Device* device_;
  Stream stream_;
  std::int64_t most_listed_;
  StepShape largest_;
  Buffer inputs_;
  Buffer memory_;
  StepArrays arrays_;
  Buffer histories_;
  Buffer workspace_;
  std::int64_t workspace_size_ = 0;
  CacheLayout cache_;
  std::array<Slot, 2> slots_;
  std::vector<QueryTile> tiles_;  // of the batch at hand, whose rows are not padded yet
  std::map<StepShape, Prepared> prepared_;
  std::int64_t steps_ = 0;
};

}  // namespace bitlathe::llm

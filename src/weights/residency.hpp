// Keeps a weight that moves between tiers in device memory while it is used.
#pragma once

#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/tiers/store.hpp"
#include "runtime/timeline.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {

// While one lives, a block of the weight is in its device's memory, for the stream's work. A thread holds one at a
// time, and more only where urgent work has paused a kernel.
class Hold {
 public:
  Hold(const PackedWeight& weight, std::int64_t block, Stream stream, bool is_use = true);
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold();

 private:
  tiers::Block* block_;
  Stream stream_;
  bool has_slot_ = false;
  std::optional<timeline::Span> span_;
  std::optional<cpu::Interruptible> unpaused_;
};

// Visits some of a stack's experts in turn, each while it is in the device's memory. The next are fetched meanwhile.
void hold_each(const PackedWeight& stack, std::span<const std::int64_t> experts, Stream stream,
               const std::function<void(std::int64_t expert)>& visit);

// Each packs a weight and hands its memory to the store: as one block, or as one for each expert.
std::shared_ptr<PackedWeight> stored_whole(tiers::Store& store, const std::string& name, Device& device,
                                           const WeightSource& source);
std::shared_ptr<PackedWeight> stored_apart(tiers::Store& store, const std::string& name, Device& device,
                                           const WeightSource& source);

// Makes an ordinary weight of one whose blocks have all stayed resident.
void take_back(PackedWeight& weight);

}  // namespace bitlathe

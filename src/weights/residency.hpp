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

// The launches that `prepare` adds, which keep the weight alive. One that moves between tiers has no lasting address,
// so they are then prepared again at each run, while it is held. A stack with its experts apart is not held.
template <typename Prepare>
LaunchList while_resident(const Weight& w, Prepare prepare) {
  LaunchList list;
  list.owners.push_back(std::make_shared<Weight>(w));
  if (w.packed().blocks.empty() || w.packed().has_experts_apart()) {
    prepare(list);
    return list;
  }
  list.add([&weight = w.packed(), prepare = std::move(prepare)](std::span<const ArrayView> /*none*/, Stream stream) {
    const Hold hold(weight, 0, stream);
    LaunchList at_address;
    prepare(at_address);
    bound_to(*weight.device, std::move(at_address))(stream);
  });
  return list;
}

// Runs such launches once. If the caller is capturing the stream, the graph keeps the weight's memory.
void run_once(const Weight& w, LaunchList list, Stream stream);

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

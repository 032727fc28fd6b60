// A model's experts on CUDA, where they do not all fit. All lie in pinned RAM, and the card has slots for the
// likeliest. Kernels look them up and copy those that are missing, so the host never learns the routes, and a step
// stays a graph.
#pragma once

#include <map>

#include "weights/packed_weight.hpp"

namespace bitlathe {

class ExpertCache {
 public:
  explicit ExpertCache(Device& device) : device_(&device) {}

  // Moves the stacks that one router chooses from to the host. Each is replaced by one that only `experts_launches` can
  // use, and only after `add_fetch`.
  void offload(std::span<Weight* const> stacks);

  [[nodiscard]] std::int64_t least_room() const;  // in bytes: a step may need all of a layer's experts
  void allocate(std::int64_t room);               // after the last layer

  // For the layer that has this stack. `positions` is int32 [tokens, 1], and negative for a token that needs no expert.
  void add_fetch(LaunchList& list, const Weight& stack, const ArrayView& ids,
                 const std::optional<ArrayView>& positions) const;

  [[nodiscard]] std::int64_t fetched_bytes() const;  // by the steps that have ended

  static Kernels kernels();

 private:
  struct Layer {
    std::vector<std::shared_ptr<PackedWeight>> stacks;
    Buffer host;  // each expert's arrays, one after another
  };

  // For the layers whose experts have arrays of the same sizes. kernels/moe/cuda_cache.py explains its tables.
  struct Pool {
    [[nodiscard]] std::int64_t experts() const { return layers[0].stacks[0]->shape[0]; }
    [[nodiscard]] std::int64_t all_experts() const { return experts() * std::ssize(layers); }

    std::int64_t expert_size = 0;
    std::vector<Layer> layers = {};
    Array memory = {}, ends = {}, slots = {}, odds = {}, owners = {}, fetched = {};
  };

  void allocate(Pool& pool, std::span<const std::int64_t> sizes, std::int64_t slots);

  Device* device_;
  std::map<std::vector<std::int64_t>, Pool> pools_;  // by those sizes
  std::map<const PackedWeight*, std::pair<const Pool*, std::int64_t>>
      layers_;  // the pool of each stack, and its layer there
};

}  // namespace bitlathe

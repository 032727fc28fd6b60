// A weight's side of the tiers.
#pragma once

#include "ops/packed_weight.hpp"
#include "runtime/tiers/store.hpp"
#include "runtime/timeline.hpp"

namespace bitlathe {

// While one lives, a block of the weight is in its device's memory, for the stream's work. A thread holds one at a
// time.
class Hold {
 public:
  Hold(const PackedWeight& weight, std::int64_t block, Stream stream, bool is_use = true);
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold();

 private:
  tiers::Block* block_;
  Stream stream_;
  std::optional<timeline::Span> span_;
};

// Visits some of a stack's experts in turn, each while it is in the device's memory. The next are fetched meanwhile.
void hold_each(const PackedWeight& stack, std::span<const std::int64_t> experts, Stream stream,
               const std::function<void(std::int64_t expert)>& visit);

// Calls `use` while the weight's source can be read, and gives it that.
using Reread = std::function<void(const std::function<void(const WeightSource&)>& use)>;

// Hands a weight's memory over to the store: as one block, or as one for each expert.
void store_whole(tiers::Store& store, const std::string& name, PackedWeight& weight, Reread reread);
void store_apart(tiers::Store& store, const std::string& name, PackedWeight& stack, Reread reread);

}  // namespace bitlathe

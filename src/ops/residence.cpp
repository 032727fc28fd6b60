// A weight's side of the tiers.
#include "ops/packed_weight.hpp"
#include "runtime/tiers/store.hpp"

namespace bitlathe {

// The weight is shared as a constant, and the store's lock orders the changes of its addresses.
Hold::Hold(const PackedWeight& weight, Stream stream, bool is_use) : block_(weight.block.get()), stream_(stream) {
  if (block_ == nullptr) return;
  const auto place = [&](void* address) {
    if (weight.words.data != address) const_cast<PackedWeight&>(weight).place_at(address);
  };
  block_->store->acquire(*block_, stream, {place, [&] { weight.refill(); }}, is_use);
}

Hold::~Hold() {
  if (block_ != nullptr) block_->store->release(*block_, stream_);
}

Tier Weight::tier() const { return packed_->block ? packed_->block->store->tier_of(*packed_->block) : Tier::device; }

void Weight::pin(bool is_pinned) const {
  if (!packed_->block) return;
  packed_->block->store->pin(*packed_->block, is_pinned);
  if (is_pinned) const Hold brought_in(*packed_, packed_->device->thread_stream(), false);
}

void Weight::set_priority(int priority) const {
  if (packed_->block) packed_->block->store->prioritize(*packed_->block, priority);
}

TierCounters Weight::tier_counters() const {
  return packed_->block ? packed_->block->store->counters() : TierCounters{{{.weights = 1, .bytes = packed_->size}}};
}

}  // namespace bitlathe

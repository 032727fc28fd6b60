#include "ops/residence.hpp"

#include "support/text.hpp"
#include "types/array_view.hpp"

namespace bitlathe {
namespace {

tiers::Store* store_of(const PackedWeight& weight) { return weight.blocks.empty() ? nullptr : weight.blocks[0]->store; }

void copy_expert(Device& device, const PackedWeight::Expert& from, const PackedWeight::Expert& to) {
  using Expert = PackedWeight::Expert;
  for (const auto array : {&Expert::words, &Expert::records, &Expert::global_scales}) {
    if (const std::int64_t size = bytes_of(from.*array); size > 0)
      device.queue_copy((to.*array).data, (from.*array).data, size, device.thread_stream());
  }
  device.synchronize(device.thread_stream());
}

}  // namespace

// The weight is shared as a constant, and the store's lock orders the changes of its addresses.
Hold::Hold(const PackedWeight& weight, std::int64_t block, Stream stream, bool is_use)
    : block_(weight.blocks.empty() ? nullptr : weight.blocks[block].get()), stream_(stream) {
  if (block_ == nullptr) return;
  const auto place = [&](void* address) {
    auto& moved = const_cast<PackedWeight&>(weight);
    if (!weight.has_experts_apart()) {
      if (weight.words.data != address) moved.place_at(address);
    } else if (weight.expert_addresses[block] != address) {
      moved.expert_addresses[block] = address;
    }
  };
  block_->store->acquire(*block_, stream, {place, [&] { weight.refill(block); }}, is_use);
  if (is_use) span_.emplace(*weight.device, stream);
}

Hold::~Hold() {
  if (span_) span_->end("using weights", block_->name);
  if (block_ != nullptr) block_->store->release(*block_, stream_);
}

void hold_each(const PackedWeight& stack, std::span<const std::int64_t> experts, Stream stream,
               const std::function<void(std::int64_t)>& visit) {
  if (stack.has_experts_apart()) store_of(stack)->expect(stack.blocks, experts);
  for (const std::int64_t expert : experts) {
    std::optional<Hold> hold;
    if (stack.has_experts_apart()) hold.emplace(stack, expert, stream);
    visit(expert);
  }
}

void store_whole(tiers::Store& store, const std::string& name, PackedWeight& weight, Reread reread) {
  weight.blocks.push_back(store.adopt(name, std::move(weight.memory), weight.size));
  weight.refill = [&weight, reread = std::move(reread)](std::int64_t /*block*/) {
    reread([&](const WeightSource& source) { weight.fill(source); });
  };
}

void store_apart(tiers::Store& store, const std::string& name, PackedWeight& stack, Reread reread) {
  Device& device = *stack.device;
  const std::int64_t size = stack.expert_size();
  for (std::int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    Buffer own = device.allocate(size);
    copy_expert(device, stack.expert(expert), stack.expert_at(own.get()));
    stack.blocks.push_back(store.adopt(text("{}[{}]", name, expert), std::move(own), size, true));
  }
  stack.drop_rows();
  stack.refill = [&stack, reread = std::move(reread)](std::int64_t expert) {
    reread([&](const WeightSource& source) {
      const auto alone = packed_from(*stack.device, shard_of(source, 0, expert, stack.shape[0]));
      copy_expert(*stack.device, alone->expert(0), stack.expert(expert));
    });
  };
}

Tier Weight::tier() const {
  tiers::Store* store = store_of(*packed_);
  return store != nullptr ? store->tier_of(packed_->blocks) : Tier::device;
}

void Weight::pin(bool is_pinned) const {
  if (tiers::Store* store = store_of(*packed_)) store->pin(packed_->blocks, is_pinned);
  for (std::int64_t block = 0; is_pinned && block < std::ssize(packed_->blocks); ++block)
    const Hold brought_in(*packed_, block, packed_->device->thread_stream(), false);
}

void Weight::set_priority(int priority) const {
  if (tiers::Store* store = store_of(*packed_)) store->prioritize(packed_->blocks, priority);
}

TierCounters Weight::tier_counters() const {
  tiers::Store* store = store_of(*packed_);
  return store != nullptr ? store->counters() : TierCounters{{{.weights = 1, .bytes = packed_->size}}};
}

}  // namespace bitlathe

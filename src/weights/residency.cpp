#include "weights/residency.hpp"

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/array_view.hpp"

namespace bitlathe {
namespace {

thread_local int slots_held = 0;  // of any store, which errs on the safe side

tiers::Store* store_of(const PackedWeight& weight) { return weight.blocks.empty() ? nullptr : weight.blocks[0]->store; }

void copy_expert(Device& device, const PackedWeight::Expert& from, const PackedWeight::Expert& to) {
  using Expert = PackedWeight::Expert;
  for (const auto array : {&Expert::words, &Expert::scale_blocks, &Expert::global_scales, &Expert::int8_scales}) {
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
  // Work that pauses a CPU kernel runs on its thread, so it must find nothing locked, and a slot free.
  unpaused_.emplace(nullptr);
  has_slot_ = block_->store->acquire(*block_, stream, {place, [&] { weight.refill(block); }}, is_use);
  if (has_slot_) ++slots_held;
  const bool may_pause = !has_slot_ || slots_held < block_->store->slot_count();
  if (may_pause) unpaused_.reset();
  if (is_use) span_.emplace(*weight.device, stream);
}

Hold::~Hold() {
  if (has_slot_) --slots_held;
  if (span_) span_->end("using weights", block_->name);
  if (block_ != nullptr) block_->store->release(*block_, stream_);
}

void run_once(const Weight& w, LaunchList list, Stream stream) {
  const PackedWeight& weight = w.packed();
  if (weight.blocks.empty()) weight.device->keep_for_capture(weight.memory, stream);
  bound_to(*weight.device, std::move(list))(stream);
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

std::shared_ptr<PackedWeight> stored_whole(tiers::Store& store, const std::string& name, Device& device,
                                           const WeightSource& source) {
  auto weight = packed_from(device, source);
  weight->blocks.push_back(store.adopt(name, std::move(weight->memory), weight->size));
  return weight;
}

std::shared_ptr<PackedWeight> stored_apart(tiers::Store& store, const std::string& name, Device& device,
                                           const WeightSource& source) {
  auto stack = std::make_shared<PackedWeight>(source.shape, source.scheme, device, true);
  stack->upload_descriptions();
  const std::int64_t size = stack->expert_size();
  const std::int64_t together = ceil_div(2 * slab_codes * cpu::thread_count(), source.rows() * source.scheme.columns);
  for (std::int64_t first = 0; first < source.shape[0]; first += together) {
    std::vector<Buffer> buffers(std::min(together, source.shape[0] - first));
    for (std::int64_t expert = first; Buffer & buffer : buffers) {
      buffer = device.allocate(size);
      stack->expert_addresses[expert++] = buffer.get();
    }
    stack->magnitudes.include(stack->fill(experts_of(source, first, std::ssize(buffers)), first));
    for (Buffer& buffer : buffers)
      stack->blocks.push_back(store.adopt(text("{}[{}]", name, stack->blocks.size()), std::move(buffer), size, true));
  }
  return stack;
}

void take_back(PackedWeight& weight) {
  const auto blocks = std::exchange(weight.blocks, {});
  weight.refill = nullptr;
  if (!weight.has_experts_apart()) {
    weight.memory = blocks[0]->home;
    return;
  }
  weight.expert_addresses.clear();
  weight.memory = weight.device->allocate(weight.size);
  weight.place_at(weight.memory.get());
  weight.upload_descriptions();
  for (std::int64_t expert = 0; expert < weight.shape[0]; ++expert)
    copy_expert(*weight.device, weight.expert_at(blocks[expert]->home.get()), weight.expert(expert));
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

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/numa.hpp"
#include "runtime/tiers/store.hpp"
#include "runtime/timeline.hpp"

namespace bitlathe::tiers {

// A forked child has no mover to end, and the condition still counts it as waiting.
Store::~Store() {
  if (!process_.is_current()) {
    static_cast<void>(std::pair(mover_.release(), changed_.release()));
    return;
  }
  Lock lock(mutex_);
  is_ending_ = true;
  changed_->notify_all();
  lock.unlock();
  if (mover_) mover_->join();
  for (Slot& slot : slots_) {
    slot.readers.push_back(slot.loaded);
    await(slot.readers);
  }
}

Store::Lock Store::locked() {
  if (!process_.is_current())
    throw value_error("weights with a memory_limit do not survive a fork; load them in the child");
  return Lock(mutex_);
}

// It lets go of the lock meanwhile. A block's source needs its owner.
void Store::load(Block& block, Slot& slot, const Owner* owner, Lock& lock) {
  if (slot.block != nullptr) slot.block->slot = nullptr;
  std::tie(slot.block, block.slot, slot.is_loading, slot.touched) = std::tuple(&block, &slot, true, ++touches_);
  const Tier tier = block.copy.tier;
  std::exception_ptr failure;
  lock.unlock();
  try {
    for (const Mark& mark : slot.readers) engine_->follow(stream_.get(), mark);
    slot.readers.clear();
    timeline::Span span(*engine_, stream_.get());
    if (tier == Tier::source) {
      engine_->synchronize(stream_.get());
      owner->place(slot.memory.get());
      owner->refill();
    } else {
      backing_.restore(block.copy, slot.memory.get(), block.size, stream_.get());
    }
    span.end(text("from {}", name_of(tier)), block.name);
    slot.loaded = engine_->mark(stream_.get());
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  slot.is_loading = false;
  changed_->notify_all();
  if (failure) {
    std::exchange(block.slot, nullptr)->block = nullptr;
    std::rethrow_exception(failure);
  }
  TierCounter& counter = reads_.at(static_cast<int>(tier));
  ++counter.reads;
  counter.bytes_read += block.size;
}

void Store::note_order(Block& block) {
  if (latest_ != nullptr) latest_->next = &block;
  latest_ = &block;
  routed_.clear();
}

void Store::expect(Blocks stack, std::span<const std::int64_t> experts) {
  Lock lock = locked();
  note_order(*stack[0]);
  for (const std::int64_t expert : experts) {
    if (!stack[expert]->home) routed_.push_back(stack[expert].get());
  }
  prefetch(lock);
}

// The next that are not resident, up to one for each slot. Nothing is known beyond a stack whose call is yet to come.
std::vector<Block*> Store::coming() const {
  std::vector<Block*> found;
  const auto has_room_after = [&](Block* block) {
    if (!block->home && block->size > 0) found.push_back(block);
    return found.size() < slots_.size();
  };
  if (!std::ranges::all_of(routed_, has_room_after) || latest_ == nullptr) return found;
  Block* block = latest_->next;
  for (std::size_t step = 0; step < blocks_.size() && !block->is_expert && has_room_after(block); ++step)
    block = block->next;
  return found;
}

// The one that has been left alone longest.
Slot* Store::idle_slot(std::span<Block* const> spared) {
  Slot* best = nullptr;
  for (Slot& slot : slots_) {
    const bool is_needed =
        slot.block != nullptr && (slot.block->holders > 0 || std::ranges::count(spared, slot.block) > 0);
    if (!slot.is_loading && !is_needed && (best == nullptr || slot.touched < best->touched)) best = &slot;
  }
  return best;
}

// Loads the first of the coming blocks that is in no slot. Only a copy that is merely queued is worth a caller's time.
bool Store::prefetch_one(bool is_mover, Lock& lock) try {
  const std::vector<Block*> next = coming();
  const auto absent = std::ranges::find(next, nullptr, &Block::slot);
  if (absent == next.end()) return false;
  Block& block = **absent;
  Slot* slot = idle_slot({next.begin(), absent});
  if (slot == nullptr || block.copy.tier == Tier::source) return false;
  if (!is_mover && !(block.copy.tier == Tier::pinned && engine_->has_streams())) {
    may_prefetch_ = true;
    changed_->notify_all();
    return false;
  }
  load(block, *slot, nullptr, lock);
  return true;
} catch (const std::exception& error) {  // whoever needs the block will meet it again
  log(error.what());
  return false;
}

void Store::prefetch(Lock& lock) {
  while (prefetch_one(false, lock)) {
  }
}

void Store::move_in_background() {
  run_near(engine_->sysfs_folder());
  for (Lock lock(mutex_); !is_ending_;) {
    may_prefetch_ = false;
    if (!prefetch_one(true, lock)) changed_->wait(lock, [&] { return may_prefetch_ || is_ending_; });
  }
}

void Store::refuse_capture(const Block& block, Stream stream) const {
  if (engine_->is_capturing(stream))
    throw value_error("'{}' moves, as it has a memory_limit, so it cannot be part of a CUDA graph", block.name);
}

bool Store::acquire(Block& block, Stream stream, const Owner& owner, bool is_use) {
  refuse_capture(block, stream);
  Lock lock = locked();
  timeline::Span waiting(*engine_, stream);
  ++block.holders;  // so that once it is in a slot, it stays
  try {
    while (!block.home && (block.slot == nullptr || block.slot->is_loading)) {
      Slot* slot = block.slot == nullptr ? idle_slot({}) : nullptr;
      if (slot != nullptr) {
        load(block, *slot, &owner, lock);
      } else {
        changed_->wait(lock);
      }
    }
    if (is_use) {
      note_use(block);
      if (!block.is_expert) note_order(block);
      if (!routed_.empty() && routed_.front() == &block) routed_.pop_front();
      used_ = &block;
    }
    if (!block.home) {
      block.slot->touched = ++touches_;
      engine_->follow(stream, block.slot->loaded);
      waiting.end("waiting for weights", block.name);
      if (block.holders == 1) promote_if_due(block, stream);
    }
    owner.place(block.home ? block.home.get() : block.slot->memory.get());
  } catch (...) {
    --block.holders;
    changed_->notify_all();
    throw;
  }
  if (is_use) prefetch(lock);
  return !block.home;
}

void Store::release(Block& block, Stream stream) noexcept {
  Lock lock(mutex_);
  if (block.slot != nullptr || engine_->has_streams()) try {
      std::vector<Mark>& readers = block.slot != nullptr ? block.slot->readers : block.readers;
      std::erase_if(readers, [&](const Mark& mark) { return engine_->has_passed(mark); });
      readers.push_back(engine_->mark(stream));
    } catch (const std::exception& error) {  // the device has failed, and will say so to the next call
      log(error.what());
    }
  --block.holders;
  changed_->notify_all();
  if (&block == used_) prefetch(lock);
}

}  // namespace bitlathe::tiers

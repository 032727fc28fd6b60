#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "runtime/tiers/store.hpp"
#include "support/environment.hpp"
#include "support/error.hpp"

namespace bitlathe::tiers {
namespace {

constexpr double half_life = 4;  // in cycles through all blocks

// In a cycle all are about as hot, and then none may displace another.
bool is_much_hotter(double heat, double other) { return heat > 2 * other + 2; }

}  // namespace

Store::Store(Engine& engine, const Budget& budget, std::function<std::string()> disk_folder)
    : engine_(&engine),
      budget_(budget),
      backing_(engine, budget.host, budget.disk, std::move(disk_folder)),
      process_(getpid()),
      streams_(budget.total > budget.memory - budget.arrays) {}

int Store::slot_count() const { return !streams_ ? 0 : 2 * largest_ <= budget_.memory ? 2 : 1; }

// A limit of a few units is not cut down to whole ones, which would leave little of it.
std::int64_t Store::room() const {
  const std::int64_t all = budget_.memory - budget_.arrays;
  const std::int64_t unit = streams_ && all >= 4 * engine_->tight_unit() ? engine_->tight_unit() : 1;
  return std::max<std::int64_t>(all / unit * unit - slot_count() * largest_, 0);
}

Buffer Store::copy_of(const Buffer& bytes, std::int64_t size, Stream stream) const {
  Buffer copy = engine_->allocate_tightly(size);
  engine_->queue_copy(copy.get(), bytes.get(), size, stream);
  engine_->synchronize(stream);
  return copy;
}

std::shared_ptr<Block> Store::adopt(std::string name, Buffer bytes, std::int64_t size) {
  if (size > budget_.memory) {
    throw value_error("memory_limit is {} bytes, which is smaller than one layer: '{}' takes {}", budget_.memory, name,
                      size);
  }
  Lock lock = locked();
  largest_ = std::max(largest_, size);
  Block* before = blocks_.empty() ? nullptr : &blocks_.back();
  Block& block = blocks_.emplace_back(Block{this, std::move(name), size, std::move(bytes)});
  block.next = &blocks_.front();
  if (before != nullptr) before->next = &block;
  resident_ += size;
  streams_ = streams_ || resident_ > room();
  const std::int64_t expected_room = room() - slot_count() * std::max<std::int64_t>(budget_.largest - largest_, 0);
  credit_ += static_cast<double>(size) * static_cast<double>(expected_room) / static_cast<double>(budget_.total + 1);
  if (streams_ && (credit_ < static_cast<double>(size) || resident_ > room())) {
    demote(block);
  } else {
    credit_ -= static_cast<double>(size);
    if (streams_ && engine_->has_streams()) block.home = copy_of(block.home, size, engine_->thread_stream());
  }
  lock.unlock();
  return {&block, [store = shared_from_this()](Block* own) { store->forget(*own); }};
}

bool Store::settle() {
  const Lock lock = locked();
  if (!streams_ || blocks_.empty()) return false;
  for (auto block = blocks_.rbegin(); resident_ > room(); ++block) {
    if (block->home) demote(*block);
  }
  for (int i = 0; i < slot_count(); ++i) slots_.push_back({engine_->allocate_tightly(largest_)});
  stream_ = engine_->new_stream(false);
  mover_ = std::make_unique<std::thread>([this] { move_in_background(); });
  return true;
}

double Store::heat_of(const Block& block) const {
  return block.heat *
         std::exp2(static_cast<double>(block.last_use - uses_) / half_life / static_cast<double>(blocks_.size()));
}

void Store::note_use(Block& block) {
  block.heat = heat_of(block) + 1;
  block.last_use = ++uses_;
  if (latest_ != nullptr) latest_->next = &block;
  latest_ = &block;
  if (!block.home) return;
  ++reads_[0].reads;
  reads_[0].bytes_read += block.size;
}

// Freeing a GPU's memory waits for the kernels that still read it.
void Store::demote(Block& block) {
  const bool is_scarce = budget_.total - room() > budget_.host;
  if (block.copy.tier == Tier::source) block.copy = backing_.keep(block.home.get(), block.size, is_scarce);
  block.home = nullptr;
  resident_ -= block.size;
}

// The block is in a slot, and only the caller holds it.
void Store::promote_if_due(Block& block, Stream stream) {
  const auto rank = [](const Block& one) { return std::pair(one.is_pinned, one.priority); };
  std::vector<Block*> weaker;
  for (Block& other : blocks_) {
    if (!other.home || other.holders > 0 || other.is_pinned || rank(other) > rank(block)) continue;
    if (rank(other) < rank(block) || is_much_hotter(heat_of(block), heat_of(other))) weaker.push_back(&other);
  }
  std::ranges::sort(weaker, {}, [&](const Block* one) { return std::pair(one->priority, heat_of(*one)); });
  std::size_t count = 0;
  for (std::int64_t free = room() - resident_; free < block.size; free += weaker[count++]->size) {
    if (count == weaker.size()) return;
  }
  for (Block* other : std::span(weaker).first(count)) demote(*other);
  block.home = copy_of(block.slot->memory, block.size, stream);
  resident_ += block.size;
  std::exchange(block.slot, nullptr)->block = nullptr;
  log(text("'{}' is now resident, in the place of {} others", block.name, count));
}

void Store::forget(Block& block) {
  if (getpid() != process_) return;
  Lock lock(mutex_);
  changed_->wait(lock, [&] { return block.slot == nullptr || !block.slot->is_loading; });
  if (block.slot != nullptr) std::exchange(block.slot, nullptr)->block = nullptr;
  if (std::exchange(block.home, nullptr)) resident_ -= block.size;
  if (block.copy.tier == Tier::pinned && stream_) try {
      engine_->synchronize(stream_.get());
    } catch (const Error& error) {
      log(error.what());
    }
  backing_.drop(block.copy);
  block.size = 0;
}

void Store::pin(Block& block, bool is_pinned) {
  const Lock lock = locked();
  std::int64_t pinned = block.size;
  for (const Block& other : blocks_) pinned += other.is_pinned && &other != &block ? other.size : 0;
  if (is_pinned && pinned > room()) {
    throw value_error(
        "'{}' cannot be pinned: that would pin {} bytes, and memory_limit leaves {} beside the space that the others "
        "pass through",
        block.name, pinned, room());
  }
  block.is_pinned = is_pinned;
}

void Store::prioritize(Block& block, int priority) {
  const Lock lock = locked();
  block.priority = priority;
}

Tier Store::tier_of(const Block& block) {
  const Lock lock = locked();
  return block.home ? Tier::device : block.copy.tier;
}

TierCounters Store::counters() {
  const Lock lock = locked();
  TierCounters all = reads_;
  all[0].bytes = resident_ + std::ssize(slots_) * largest_;
  for (const Block& block : blocks_) {
    if (block.size == 0) continue;
    ++all.at(static_cast<int>(block.home ? Tier::device : block.copy.tier)).weights;
    all.at(static_cast<int>(block.copy.tier)).bytes += block.copy.size;
  }
  return all;
}

}  // namespace bitlathe::tiers

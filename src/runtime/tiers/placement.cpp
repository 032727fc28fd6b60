#include <algorithm>
#include <cmath>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/tiers/store.hpp"

namespace bitlathe::tiers {
namespace {

constexpr double half_life = 4;  // in cycles through all blocks

// In a cycle all are used alike, and then none may displace another.
bool are_many_more(double uses, double others) { return uses > 2 * others + 2; }

}  // namespace

Store::Store(Engine& engine, const Budget& budget, std::function<std::string()> disk_folder)
    : engine_(&engine),
      budget_(budget),
      backing_(engine, budget.host, budget.disk, std::move(disk_folder)),
      streams_(budget.total > budget.memory - budget.arrays) {}

// Where the arrays leave no room even for one, the limit is passed anyway.
int Store::slot_count() const {
  const std::int64_t left = budget_.memory - budget_.arrays;
  return !streams_ ? 0 : 2 * largest_ <= (largest_ <= left ? left : budget_.memory) ? 2 : 1;
}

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

std::shared_ptr<Block> Store::adopt(std::string name, Buffer bytes, std::int64_t size, bool is_expert) {
  if (size > budget_.memory) {
    throw value_error("memory_limit is {} bytes, which is smaller than one {}: '{}' takes {}", budget_.memory,
                      is_expert ? "expert" : "layer", name, size);
  }
  Lock lock = locked();
  largest_ = std::max(largest_, size);
  Block* before = blocks_.empty() ? nullptr : &blocks_.back();
  Block& block = blocks_.emplace_back(Block{this, std::move(name), size, is_expert});
  block.next = &blocks_.front();
  if (before != nullptr) before->next = &block;
  move_in(block, std::move(bytes));
  streams_ = streams_ || resident_ > room();
  if (!streams_) ++loose_;
  const std::int64_t expected_room = room() - slot_count() * std::max<std::int64_t>(budget_.largest - largest_, 0);
  credit_ += static_cast<double>(size) * static_cast<double>(expected_room) / static_cast<double>(budget_.total + 1);
  if (streams_ && (credit_ < static_cast<double>(size) || resident_ > room())) {
    demote(block);
  } else {
    credit_ -= static_cast<double>(size);
    if (streams_ && engine_->has_streams()) block.home = copy_of(block.home, size, engine_->thread_stream());
  }
  lock.unlock();
  return {&block, [store = shared_from_this()](Block* released) { store->forget(*released); }};
}

bool Store::settle() {
  const Lock lock = locked();
  if (const std::int64_t passage = slot_count() * largest_; budget_.arrays + passage > budget_.memory) {
    warn(text(
        "memory_limit is {} bytes, but tensors that are not quantized cannot move and take {}, and the rest needs {}",
        budget_.memory, budget_.arrays, passage));
  }
  if (!streams_ || blocks_.empty()) return false;
  for (auto block = blocks_.rbegin(); resident_ > room(); ++block) {
    if (block->home) demote(*block);
  }
  for (std::size_t i = 0; i < loose_ && engine_->has_streams(); ++i) {
    if (Block& block = blocks_[i]; block.home) block.home = copy_of(block.home, block.size, engine_->thread_stream());
  }
  for (int i = 0; i < slot_count(); ++i) slots_.push_back({engine_->allocate_tightly(largest_)});
  stream_ = engine_->new_stream(false);
  mover_ = std::make_unique<std::thread>([this] { move_in_background(); });
  return true;
}

double Store::half_lives() const {
  return static_cast<double>(uses_) / half_life / static_cast<double>(blocks_.size());
}

double Store::recent_uses(const Block& block) const { return std::exp2(block.rank.heat - half_lives()); }

void Store::set_rank(Block& block, const Block::Rank& rank) {
  if (residents_.erase({block.rank, &block}) > 0) residents_.emplace(rank, &block);
  pinned_ += (static_cast<int>(rank.is_pinned) - static_cast<int>(block.rank.is_pinned)) * block.size;
  block.rank = rank;
}

void Store::note_use(Block& block) {
  ++uses_;
  set_rank(block, {block.rank.is_pinned, block.rank.priority, half_lives() + std::log2(recent_uses(block) + 1)});
  if (!block.home) return;
  ++reads_[0].reads;
  reads_[0].bytes_read += block.size;
}

void Store::move_in(Block& block, Buffer home) {
  block.home = std::move(home);
  residents_.emplace(block.rank, &block);
  resident_ += block.size;
}

// Before their memory is freed. A wait for the whole device would end any thread's capture of a CUDA graph.
void Store::await(std::vector<Mark>& marks) noexcept try {
  for (const Mark& mark : std::exchange(marks, {})) engine_->follow(engine_->thread_stream(), mark);
} catch (const std::exception& error) {  // the device has failed, and will say so to the next call
  log(error.what());
}

void Store::move_out(Block& block) {
  await(block.readers);
  block.home = nullptr;
  if (residents_.erase({block.rank, &block}) > 0) resident_ -= block.size;
}

void Store::demote(Block& block) {
  const bool is_scarce = budget_.total - room() > budget_.host;
  if (block.copy.tier == Tier::source) block.copy = backing_.keep(block.home.get(), block.size, is_scarce);
  move_out(block);
}

// The block is in a slot, and only the caller holds it.
void Store::promote_if_due(Block& block, Stream stream) {
  const auto displaces = [&](const Block& other) {
    if (block.rank.is_pinned || other.rank.is_pinned) return !other.rank.is_pinned;
    if (block.rank.priority != other.rank.priority) return block.rank.priority > other.rank.priority;
    return are_many_more(recent_uses(block), recent_uses(other));
  };
  std::vector<Block*> displaced;
  std::int64_t free = room() - resident_;
  for (auto weakest = residents_.begin(); free < block.size; ++weakest) {
    if (weakest == residents_.end() || !displaces(*weakest->second)) return;
    if (weakest->second->holders == 0) free += displaced.emplace_back(weakest->second)->size;
  }
  for (Block* other : displaced) demote(*other);
  move_in(block, copy_of(block.slot->memory, block.size, stream));
  std::exchange(block.slot, nullptr)->block = nullptr;
  log(text("'{}' is now resident, in the place of {} others", block.name, displaced.size()));
}

void Store::forget(Block& block) {
  if (!process_.is_current()) return;
  Lock lock(mutex_);
  changed_->wait(lock, [&] { return block.slot == nullptr || !block.slot->is_loading; });
  if (block.slot != nullptr) std::exchange(block.slot, nullptr)->block = nullptr;
  move_out(block);
  set_rank(block, {});
  if (block.copy.tier == Tier::pinned && stream_) try {
      engine_->synchronize(stream_.get());
    } catch (const Error& error) {
      log(error.what());
    }
  backing_.drop(block.copy);
  block.size = 0;
}

void Store::pin(Blocks blocks, bool is_pinned) {
  const Lock lock = locked();
  std::int64_t pinned = pinned_;
  for (const std::shared_ptr<Block>& block : blocks) pinned += block->rank.is_pinned ? 0 : block->size;
  if (is_pinned && pinned > room()) {
    const std::string& name = blocks[0]->name;
    throw value_error(
        "'{}' cannot be pinned: that would pin {} bytes, and memory_limit leaves {} beside the space that the others "
        "pass through",
        name.substr(0, blocks[0]->is_expert ? name.rfind('[') : name.size()), pinned, room());
  }
  for (const std::shared_ptr<Block>& block : blocks)
    set_rank(*block, {is_pinned, block->rank.priority, block->rank.heat});
}

void Store::prioritize(Blocks blocks, int priority) {
  const Lock lock = locked();
  for (const std::shared_ptr<Block>& block : blocks)
    set_rank(*block, {block->rank.is_pinned, priority, block->rank.heat});
}

Tier Store::tier_of(Blocks blocks) {
  const Lock lock = locked();
  Tier slowest = Tier::device;
  for (const std::shared_ptr<Block>& block : blocks) slowest = std::max(slowest, block->tier());
  return slowest;
}

TierCounters Store::counters() {
  const Lock lock = locked();
  TierCounters all = reads_;
  all[0].bytes = resident_ + std::ssize(slots_) * largest_;
  for (const Block& block : blocks_) {
    if (block.size == 0) continue;
    ++all.at(static_cast<int>(block.tier())).weights;
    all.at(static_cast<int>(block.copy.tier)).bytes += block.copy.size;
  }
  return all;
}

}  // namespace bitlathe::tiers

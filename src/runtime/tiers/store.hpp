// Holds more blocks than a device's memory may. A model reads its layers in a cycle, where dropping the least recently
// used would miss every time. So a fixed part stays resident, evenly spread, and the rest passes through two slots:
// one is read by a kernel while the next in the order last seen comes into the other. Experts have no such order: each
// call says which it needs, and the most used stay.
#pragma once

#include <condition_variable>
#include <deque>
#include <limits>
#include <mutex>
#include <set>
#include <span>
#include <thread>
#include <utility>

#include "base/support/fork.hpp"
#include "runtime/tiers/backing.hpp"

namespace bitlathe::tiers {

class Store;
struct Slot;

// A weight's bytes, or one expert's. All but the first four are the store's, under its lock.
struct Block {
  Store* store;
  std::string name;
  std::int64_t size;
  bool is_expert;

  Buffer home = {};                // while it is resident
  std::vector<Mark> readers = {};  // of its home
  Slot* slot = nullptr;
  Copy copy = {};
  Block* next = nullptr;  // what was used after it. A stack's first expert stands for all
  int holders = 0;

  // Its claim to be resident.
  struct Rank {
    bool is_pinned = false;
    int priority = 0;
    // The logarithm of its uses, each of which counts twice as much as one a half-life earlier. So the order of two
    // blocks changes only when one is used.
    double heat = -std::numeric_limits<double>::infinity();

    auto operator<=>(const Rank&) const = default;
  } rank = {};

  [[nodiscard]] Tier tier() const { return home ? Tier::device : copy.tier; }
};

using Blocks = std::span<const std::shared_ptr<Block>>;

struct Slot {
  Buffer memory;
  Block* block = nullptr;
  bool is_loading = false;
  Mark loaded = {};
  std::vector<Mark> readers = {};
  std::int64_t touched = 0;
};

// What only a block's weight can do. Neither is kept beyond the call that it is given to.
struct Owner {
  std::function<void(void* address)> place;  // called while nothing reads the old one
  std::function<void()> refill;              // from its source, to where it was placed
};

class Store : public std::enable_shared_from_this<Store> {
 public:
  struct Budget {
    std::int64_t memory;
    std::int64_t host;
    std::int64_t disk;
    std::int64_t arrays = 0;   // bytes that count against `memory` and cannot move
    std::int64_t total = 0;    // of all blocks, roughly,
    std::int64_t largest = 0;  // and of one
  };

  Store(Engine& engine, const Budget& budget, std::function<std::string()> disk_folder);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  // In the order of their expected use. The result keeps the store alive, and dropping it frees the block.
  std::shared_ptr<Block> adopt(std::string name, Buffer bytes, std::int64_t size, bool is_expert = false);

  // After the last of them. False if all are resident, so that no store is needed.
  bool settle();

  // Between these the block is in the device's memory, for the stream's work.
  // Without `is_use`, nothing is learnt from it. True if it takes up a slot.
  bool acquire(Block& block, Stream stream, const Owner& owner, bool is_use);
  void release(Block& block, Stream stream) noexcept;

  [[nodiscard]] int slot_count() const;
  void refuse_capture(const Block& block, Stream stream) const;

  // These experts of a stack are about to be used, in this order.
  void expect(Blocks stack, std::span<const std::int64_t> experts);

  // They take effect when a block is next acquired.
  void pin(Blocks blocks, bool is_pinned);
  void prioritize(Blocks blocks, int priority);

  Tier tier_of(Blocks blocks);  // the slowest
  TierCounters counters();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // placement.cpp: what is resident.
  [[nodiscard]] std::int64_t room() const;  // for all that is resident
  [[nodiscard]] double half_lives() const;  // so far
  [[nodiscard]] double recent_uses(const Block& block) const;
  [[nodiscard]] Buffer copy_of(const Buffer& bytes, std::int64_t size, Stream stream) const;
  void set_rank(Block& block, const Block::Rank& rank);
  void note_use(Block& block);
  void move_in(Block& block, Buffer home);
  void move_out(Block& block);
  void await(std::vector<Mark>& marks) noexcept;
  void demote(Block& block);
  void promote_if_due(Block& block, Stream stream);
  void forget(Block& block);

  // streaming.cpp: what is in the slots.
  Lock locked();
  void load(Block& block, Slot& slot, const Owner* owner, Lock& lock);
  void note_order(Block& block);
  [[nodiscard]] std::vector<Block*> coming() const;
  Slot* idle_slot(std::span<Block* const> spared);
  bool prefetch_one(bool is_mover, Lock& lock);
  void prefetch(Lock& lock);
  void move_in_background();

  Engine* engine_;
  Budget budget_;
  Backing backing_;
  Process process_;
  std::mutex mutex_;
  std::unique_ptr<std::condition_variable> changed_ = std::make_unique<std::condition_variable>();
  std::deque<Block> blocks_;
  std::deque<Slot> slots_;
  Buffer stream_;
  std::int64_t largest_ = 0;
  std::set<std::pair<Block::Rank, Block*>> residents_;  // the weakest first
  std::int64_t resident_ = 0;                           // bytes
  std::int64_t pinned_ = 0;                             // bytes
  double credit_ = 0;                                   // bytes that are due to stay resident
  bool streams_;
  std::size_t loose_ = 0;        // the first blocks, which came before that was known
  Block* latest_ = nullptr;      // in the order of the layers
  std::deque<Block*> routed_;    // the experts that come next, and were not resident
  const Block* used_ = nullptr;  // last
  std::int64_t uses_ = 0;
  std::int64_t touches_ = 0;
  TierCounters reads_ = {};
  bool may_prefetch_ = false;
  bool is_ending_ = false;
  std::unique_ptr<std::thread> mover_;
};

}  // namespace bitlathe::tiers
